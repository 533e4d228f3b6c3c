import glob
import json
import re
import shlex
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest

from kiln.cli.main import main
from kiln.core.errors import InputError
from kiln.serving.backends import choose_backend, find_engine
from support.bundles import make_bundle
from support.gaudi import gaudi_host


@pytest.mark.parametrize(("target", "adjustment"), [("gaudi2", "false"), ("gaudi3", None)])
def test_a_bundle_boots_on_gaudi_as_its_generation_needs(tiny_source, tmp_path, dry_run, target, adjustment):
    command, env = dry_run(
        make_bundle(tiny_source(), tmp_path / "bundle", target, tp=2), "--backend", "hpu", "--kv-cache", "fp8"
    )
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


def test_every_parallel_size_reaches_the_command_and_the_modules(tiny_source, tmp_path, dry_run, monkeypatch):
    bundle = make_bundle(
        tiny_source("mixtral"), tmp_path / "bundle", tp=2, expert_parallel=True, block_names=("experts",)
    )
    sizes = "--tensor-parallel-size 2 --pipeline-parallel-size 2 --data-parallel-size 2 --enable-expert-parallel"
    assert sizes in dry_run(bundle, "--backend", "cpu", "--pp", "2", "--dp", "2")[0]
    command, env = dry_run(bundle, "--backend", "hpu", "--dp", "4")
    assert "--tensor-parallel-size 2 --data-parallel-size 4 --enable-expert-parallel" in command
    assert env["HABANA_VISIBLE_MODULES"] == "0,1,2,3,4,5,6,7"
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "4,5,6,7")
    assert dry_run(bundle, "--backend", "hpu")[1]["HABANA_VISIBLE_MODULES"] == "4,5"
    assert dry_run(bundle, "--backend", "hpu", "--", "-tp=4")[1]["HABANA_VISIBLE_MODULES"] == "4,5,6,7"


@pytest.mark.parametrize(("method", "flag"), [("awq", "awq_hpu"), ("gptq", "gptq_hpu"), ("fp8", None), ("mxfp4", None)])
def test_checkpoints_made_elsewhere_launch_as_they_are(tmp_path, dry_run, method, flag):
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": method}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command, env = dry_run(tmp_path, "--backend", "hpu", "--tp", "2")
    assert f"--quantization {flag}" in command if flag else "--quantization" not in command
    assert env["VLLM_SCALE_ADJUSTMENT"] is env["QUANT_CONFIG"] is None


@pytest.mark.parametrize(
    ("target", "plugin", "flags", "cache"),
    [
        ("gaudi2", None, [], "bfloat16"),
        ("gaudi2", "0.30.0", [], "bfloat16"),
        ("gaudi2", "0.33.0", [], "fp8_inc"),
        ("gaudi2", "0.30.0", ["--kv-cache", "fp8"], "fp8_inc"),
        ("gaudi2", "0.30.0", ["--", "--kv-cache-dtype", "fp8_inc"], "fp8_inc"),
        ("gaudi3", "0.26.0", [], "fp8_inc"),
        ("gaudi3", "0.26.0", ["--kv-cache", "bf16"], "bfloat16"),
    ],
)
@pytest.mark.parametrize("is_plain", [False, True])
def test_an_fp8_cache_is_served_only_where_it_is_sound(
    tiny_source, tmp_path, dry_run, caplog, is_plain, target, plugin, flags, cache
):
    folder = make_bundle(tiny_source(), tmp_path / "model", target, kv_cache="fp8")
    if is_plain:
        (folder / "manifest.json").unlink()
    with gaudi_host(tmp_path, target.upper(), versions={"vllm-gaudi": plugin}) if plugin else nullcontext():
        command, _ = dry_run(folder, "--backend", "hpu", *flags)
    assert re.findall(r"--kv-cache-dtype (\S+)", command) == [cache]
    assert ("gets a BF16 KV cache" in caplog.text) == (cache == "bfloat16" and not flags)


@pytest.mark.parametrize("home", ["home", "home[b]"])
def test_vllm_is_given_a_path_that_it_can_glob(tiny_source, tmp_path, dry_run, monkeypatch, home):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / home))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    bundle = make_bundle(tiny_source(), tmp_path / "run[a]" / "bundle*")
    given = shlex.split(dry_run(bundle, "--backend", "cpu")[0].partition(" serve ")[2])[0]
    found = glob.glob(f"{given}/*.safetensors")  # noqa: PTH207  # as vLLM does
    assert [Path(path).resolve() for path in found] == [bundle / "model.safetensors"]


def test_granites_experts_are_not_given_to_a_plugin_that_cannot_load_them(tiny_source, tmp_path, dry_run):
    fp8 = make_bundle(tiny_source("granitemoe"), tmp_path / "fp8")
    bf16 = make_bundle(tiny_source("granitemoe"), tmp_path / "bf16", block_names=("experts",))
    for plugin, bundle, status in (("0.26.0", fp8, 0), ("0.30.0", fp8, 2), ("0.33.0", bf16, 0)):
        with gaudi_host(tmp_path, versions={"vllm-gaudi": plugin}):
            assert main(["serve", str(bundle), "--dry-run"]) == status
