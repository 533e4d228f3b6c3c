"""Serving a bundle's original through INC. The launches are only printed."""

import json
import pickle
from pathlib import Path

import pytest

from kiln.core.bundle.manifest import Verification, read_manifest
from kiln.core.bundle.origins import Origin, remember_origin
from kiln.core.disk.files import folder_sha256
from kiln.core.disk.home import open_home
from support.bundles import make_bundle
from support.edits import editing_json

HPU = ("--backend", "hpu")
NPZ = "inc/g2/inc_output_hooks_maxabs_0_1.npz"


def route(original):
    return *HPU, "--route", "inc", "--original", original


def served_files(env):
    return Path(json.loads(Path(env["QUANT_CONFIG"]).read_text())["dump_stats_path"]).parent


@pytest.mark.parametrize(
    ("wishes", "fp8_cache", "patching"),
    [
        ({}, True, None),
        ({"kv_cache": "bf16", "scale_method": "act_maxabs_hw_weights_pcs_maxabs_pow2", "address": None}, False, "0"),
    ],
)
def test_inc_gets_copies_of_a_moved_bundles_files(tiny_source, tmp_path, dry_run, printed, wishes, fp8_cache, patching):
    bundle = make_bundle(tiny_source(), tmp_path / "made", tp=2, **wishes).rename(tmp_path / "moved")
    command, env = dry_run(bundle, *route(tiny_source()))
    assert f"serve {tiny_source()} " in command and "--quantization inc" in command
    assert ("fp8_inc" in command, env.get("RUNTIME_SCALE_PATCHING")) == (fp8_cache, patching)
    assert "VLLM_SCALE_ADJUSTMENT" not in env and served_files(env).is_relative_to(tmp_path / "home" / "cache")
    assert folder_sha256(bundle / "inc" / "g2").items() < folder_sha256(served_files(env)).items()

    direct = dry_run(tiny_source(), *HPU, "--tp", 2, "--quant-config", bundle / "inc" / "maxabs_quant_g2.json")
    assert direct[1]["QUANT_CONFIG"] == env["QUANT_CONFIG"]
    advice = [printed(bundle, *route(tiny_source()), "--tp", tp, status=2)["error"] for tp in (1, 4)]
    assert ["unify" in text for text in advice] == [True, False] and all("--tp 2" in text for text in advice)


def test_a_config_that_does_not_quantize_is_refused(tiny_source, tmp_path, printed):
    inc = make_bundle(tiny_source(), tmp_path / "bundle") / "inc"
    with editing_json(inc / "maxabs_quant_g2.json") as config:
        del config["mode"]
    for name in ("maxabs_measure_g2.json", "maxabs_quant_g2.json"):
        assert "QUANTIZE" in printed(tiny_source(), *HPU, "--quant-config", inc / name, status=2)["error"]


def test_no_pickle_of_anothers_reaches_inc(tiny_source, tmp_path, dry_run, printed):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle")
    sound = (bundle / NPZ).read_bytes()
    (bundle / NPZ).write_bytes(pickle.dumps(print))
    assert f"{NPZ} does not match its hash" in printed(bundle, *route(tiny_source()), status=1)["error"]

    (bundle / "manifest.json").unlink()  # now a calibration from elsewhere, which no hash covers
    flags = (*HPU, "--quant-config", bundle / "inc" / "maxabs_quant_g2.json")
    assert (served_files(dry_run(tiny_source(), *flags)[1]) / Path(NPZ).name).read_bytes() == sound
    (bundle / NPZ).with_suffix(".json").unlink()
    assert "not an .npz file" in printed(tiny_source(), *flags, status=2)["error"]


@pytest.mark.parametrize("parallel", [False, True])
def test_the_expert_layout_is_the_measured_one(tiny_source, tmp_path, dry_run, printed, parallel):
    source = tiny_source("mixtral")
    bundle = make_bundle(source, tmp_path / "bundle", tp=2, expert_parallel=parallel)
    own, other = ("--no-expert-parallel", "--expert-parallel")[:: -1 if parallel else 1]
    flags = (*HPU, "--tp", 2, "--quant-config", bundle / "inc" / "maxabs_quant_g2.json")
    for statement in ("inc/kiln_provenance_g2.json", "manifest.json"):
        assert ("--enable-expert-parallel" in dry_run(source, *flags)[0]) == parallel
        assert "expert parallelism" in printed(source, *flags, other, status=2)["error"]
        (bundle / statement).unlink()
    assert "do not tell" in printed(source, *flags, status=2)["error"]
    assert ("--enable-expert-parallel" in dry_run(source, *flags, own)[0]) == parallel


def test_neither_tuning_nor_the_verdict_is_dropped_in_silence(tiny_source, tmp_path, printed):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", preset="tuned")
    passed = Verification(backend="cpu", engine="", verdict="pass", max_model_len=64)
    read_manifest(bundle).model_copy(update={"verification": passed}).write(bundle)
    assert "--allow-untuned" in printed(bundle, *route(tiny_source()), status=2)["error"]
    launch = printed(bundle, *route(tiny_source()), "--allow-untuned")
    assert launch["verdict"] is None and "The verdict (pass) is of the bundle's own weights" in launch["notes"][0]


def test_the_original_is_where_this_host_remembers_it(tiny_source, tmp_path, dry_run, printed):
    bundle, flags = make_bundle(tiny_source(), tmp_path / "bundle"), (*HPU, "--route", "inc")
    assert "--original" in printed(bundle, *flags, status=2)["error"]
    remember_origin(open_home(), "key", Origin(str(tiny_source()), None))
    assert f"serve {tiny_source()} " in dry_run(bundle, *flags)[0]
