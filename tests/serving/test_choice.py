"""`kiln serve` serves what passed, as far as it was judged, and says so when it does not."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from kiln.core.bundle.manifest import Verification, read_manifest
from kiln.core.disk.home import open_home
from kiln.core.disk.in_use import is_in_use
from kiln.serving.process.ports import claim_port
from kiln.tasks.runtime.tracking import mlflow_client
from support.bundles import make_bundle
from support.edits import editing_json
from support.gaudi import gaudi_host

BUCKETS = "# For --max-model-len {} --max-num-seqs 4 --max-num-batched-tokens 256\n(1, 128, 0)\n(1, 1, 1)\n"


@pytest.fixture(scope="module")
def unjudged(tiny_source, tmp_path_factory):
    return make_bundle(tiny_source(), tmp_path_factory.mktemp("unjudged") / "bundle", hashes_source=True)


@pytest.fixture
def judged(unjudged, tmp_path):
    def judged(verdict="pass", context=None, own_limit=None, name="bundle", flags=()):
        bundle, manifest = shutil.copytree(unjudged, tmp_path / name), read_manifest(unjudged)
        verification = Verification(backend="cpu", engine="", verdict=verdict, max_model_len=context, extra_flags=flags)
        launch = manifest.launch.model_copy(update={"max_model_len": own_limit})
        manifest.model_copy(update={"verification": verification, "launch": launch}).write(bundle)
        return bundle

    return judged


def test_a_failed_bundle_is_refused_unless_the_user_insists(judged, printed):
    bundle = judged("fail")
    assert "failed the gate" in printed(bundle, status=2)["error"]
    launch = printed(bundle, "--allow-failed")
    assert (launch["verdict"], launch["notes"]) == ("fail", ["This bundle failed the gate."])
    with editing_json(bundle / "manifest.json") as manifest:
        manifest["verification"]["verdict"] = "pass"
    assert "checksum" in printed(bundle, status=1)["error"]


def test_only_a_pass_is_served_without_a_word(judged, unjudged, printed):
    launches = [printed(bundle) for bundle in (judged(), judged("inconclusive", name="other"), unjudged)]
    assert [launch["verdict"] for launch in launches] == ["pass", "inconclusive", None]
    passed, inconclusive, never = ("".join(launch["notes"]) for launch in launches)
    assert not passed and "inconclusive" in inconclusive and "not been judged" in never


def test_flags_that_decided_the_verdict_must_be_given_again(judged, printed):
    bundle = judged(flags=("--enforce-eager", "--kv-cache-dtype", "bfloat16"))
    assert printed(bundle, status=2)["error"].endswith("-- --enforce-eager --kv-cache-dtype bfloat16")
    assert "--enforce-eager" in printed(bundle, "--", "--kv_cache_dtype=bfloat16")["notes"][0]


def test_what_became_of_a_version_in_the_registry_is_said(judged, printed):
    client = mlflow_client(open_home())
    client.create_registered_model("shop")
    tags = {"kiln.approved_by": "Ada", "kiln.approval_reason": "a new tone"}
    version = client.create_model_version("shop", str(judged("inconclusive")), tags=tags).version
    client.set_registered_model_alias("shop", "champion", version)
    launch = printed("models:/shop@champion")
    assert (launch["verdict"], launch["notes"]) == ("approved", ["This version was approved by Ada: a new tone"])
    for tag, words in (("kiln.rolled_back", "rolled back"), ("kiln.failed_retest", "last retest")):
        client.set_model_version_tag("shop", version, tag, "true")
        assert words in printed("models:/shop@champion")["notes"][-1]


@pytest.mark.parametrize(
    ("context", "own_limit", "buckets", "flags", "limit", "note"),
    [
        (200, None, None, (), "200", ""),
        (200, 100, None, (), "100", ""),
        (200, None, None, ("--max-model-len", 300), "300", "Nothing beyond that was judged"),
        (200, None, None, ("--", "--max_model_len=1k"), "1k", ""),
        (200, None, 256, (), "200", "own limit of 200 stays"),
        (200, None, 128, (), "128", ""),
        (200, None, 256, ("--", "--max-model-len", 150), "150", ""),
    ],
)
def test_a_bundle_is_served_as_far_as_it_was_judged(
    judged, printed, tmp_path, context, own_limit, buckets, flags, limit, note
):
    (tmp_path / "buckets.txt").write_text(BUCKETS.format(buckets))
    flags = ("--buckets", tmp_path / "buckets.txt", *flags) if buckets else flags
    launch = printed(judged("pass", context, own_limit), "--backend", "hpu", *flags)
    assert re.findall(r"--max.model.len.(\S+)", " ".join(launch["command"])) == [limit]
    assert note in launch["notes"][0] if note else not launch["notes"]


@pytest.mark.parametrize(("positions", "limit"), [(1000, 1000), (131_072, 4096)])
def test_a_manifest_that_lacks_the_judged_context_gets_the_first_default(judged, dry_run, positions, limit):
    bundle = judged()
    with editing_json(bundle / "config.json") as config:
        config["max_position_embeddings"] = positions
    assert f"--max-model-len {limit}" in dry_run(bundle)[0]


def test_all_that_a_server_reads_is_held_until_it_stops(judged, tiny_source, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    bundle, original = judged(), shutil.copytree(tiny_source(), tmp_path / "original[a]")
    (tmp_path / "buckets.txt").write_text(BUCKETS.format(128))
    flags = ["--route", "inc", "--original", original, "--buckets", tmp_path / "buckets.txt"]
    command = [sys.executable, "-P", "-m", "kiln.cli.main", "serve", bundle, "--json", "--port", str(claim_port())]
    with gaudi_host(tmp_path, busy=[]), subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as serving:
        try:
            assert json.loads(serving.stdout.readline())["verdict"] is None
            kinds = ("inc", "buckets", "links", "graphs")
            read = [bundle, *(next((tmp_path / "home" / "cache" / kind).glob("*/")) for kind in kinds)]
            assert all(map(is_in_use, read))
        finally:
            serving.terminate()
    assert not any(map(is_in_use, read))
