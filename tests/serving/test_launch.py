import json
import shlex

import pytest

from kiln.cli.main import main
from kiln.core.errors import InputError
from kiln.serving.backends import choose_backend, find_engine
from support.bundles import make_bundle
from support.gaudi import gaudi_host


@pytest.fixture
def dry_run(capsys):
    def dry_run(model, *flags):
        assert main(["serve", str(model), "--dry-run", "--json", *flags]) == 0
        launch = json.loads(capsys.readouterr().out)
        return shlex.join(launch["command"]), launch["env"]

    return dry_run


@pytest.mark.parametrize(("target", "adjustment"), [("gaudi2", "false"), ("gaudi3", None)])
def test_a_bundle_boots_on_gaudi_as_its_generation_needs(tiny_source, tmp_path, dry_run, target, adjustment):
    command, env = dry_run(make_bundle(tiny_source(), tmp_path / "bundle", target, tp=2), "--backend", "hpu")
    for flag in ("--kv-cache-dtype fp8_inc", "--tensor-parallel-size 2", "--dtype bfloat16", "--host 127.0.0.1"):
        assert flag in command
    assert (env["VLLM_SCALE_ADJUSTMENT"], env["VLLM_WORKER_MULTIPROC_METHOD"]) == (adjustment, "spawn")
    assert env["QUANT_CONFIG"] is env["KILN_CPU_TARGET"] is None


def test_a_plain_checkpoint_keeps_the_plugins_defaults(tiny_source, dry_run):
    command, env = dry_run(tiny_source(), "--backend", "hpu", "--", "--max-num-seqs", "4")
    assert "fp8_inc" not in command and "VLLM_SCALE_ADJUSTMENT" not in env
    assert command.endswith("--max-num-seqs 4")


def test_per_rank_files_are_used_only_at_their_own_sizes(tiny_source, tmp_path, dry_run):
    bundle = make_bundle(tiny_source(), tmp_path / "bundle", tp=2, pp=2, rank_files=True)
    command, env = dry_run(bundle, "--backend", "cpu")
    assert "--load-format kiln_ranks" in command and "--pipeline-parallel-size 2" in command
    assert (env["VLLM_PLUGINS"], env["KILN_CPU_TARGET"]) == ("kiln,kiln_ranks", "gaudi2")
    assert "--load-format" not in dry_run(bundle, "--tp", "4")[0]


def test_cards_that_do_not_suit_are_refused_before_booting(tmp_path):
    with gaudi_host(tmp_path, "GAUDI3", 2):
        assert choose_backend("auto") == "hpu"
        assert find_engine("hpu", "gaudi3", 2).hardware == "2 x Gaudi 3"
        with pytest.raises(InputError, match="this host has Gaudi 3"):
            find_engine("hpu", "gaudi2", 1)
        with pytest.raises(InputError, match="this host shows 2"):
            find_engine("hpu", "gaudi3", 4)
    with gaudi_host(tmp_path, count=0), pytest.raises(InputError, match="no Gaudi was found"):
        find_engine("hpu", "gaudi2", 1)
