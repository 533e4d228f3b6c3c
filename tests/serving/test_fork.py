"""The launches for DeepSeek on Gaudi. They are only printed: neither a card nor the fork is here."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from kiln.cli.main import main
from kiln.core.bundle.verify import find_problems
from kiln.core.checkpoint.deepseek.prepared import Prepared
from kiln.core.disk.files import file_sha256
from kiln.core.errors import InputError
from support.bundles import make_bundle


@pytest.fixture
def dry_run(capsys):
    def dry_run(model, *flags, backend="hpu", status=0):
        assert main(["serve", str(model), "--dry-run", "--json", "--backend", backend, *flags]) == status
        printed = capsys.readouterr()
        if status:
            return printed.err
        launch = json.loads(printed.out)
        return shlex.join(launch["command"]), launch["env"], printed.err

    return dry_run


def test_v41_starts_the_forks_launcher_on_the_prepared_folder(deepseek, dry_run):
    bundle = deepseek.bundle("v41", "gaudi2", 2, 2)
    command, env, note = dry_run(bundle, "--", "--no-v2")
    assert f"-m vllm_gaudi.entrypoints.deepseek_v41 {bundle}/prepared --host 127.0.0.1 --port 8000" in command
    assert command.endswith("--tensor-parallel-size 2 --pipeline-parallel-size 2 --no-v2")
    assert (env["GC_KERNEL_PATH"], env["HABANA_VISIBLE_MODULES"]) == (None, "0,1,2,3")
    assert "has not been run on Kiln's files" in note


def test_v4_starts_the_forks_launcher_on_the_original(deepseek, dry_run):
    source, bundle = deepseek.source("v4").folder, deepseek.bundle("v4", "gaudi2", 1, 1)
    for model in (source, bundle):
        command, _, _ = dry_run(model)
        assert f"-m vllm_gaudi.entrypoints.deepseek_v4 {source} " in command and "--tensor-parallel-size 2" in command
    assert f"vllm.entrypoints.cli.main serve {bundle} " in dry_run(bundle, backend="cpu")[0]


def test_a_moved_v41_is_served_from_links_with_paths_that_hold(deepseek, dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    moved = shutil.copytree(deepseek.bundle("v41", "gaudi2", 2, 2), tmp_path / "moved")
    prepared = Prepared(Path(dry_run(moved)[0].partition("deepseek_v41 ")[2].split()[0]))
    assert prepared.folder.is_relative_to(tmp_path / "home") and len(list(prepared.sidecars(0, 1))) > 1
    for record in prepared.manifest["engram_host_shards"].values():
        shard = prepared.folder / record["file"]
        assert file_sha256(shard) == record["sha256"]
        tables = json.loads(shard.read_text())["tables"].values()
        assert {table["file"] for table in tables} == {str(moved / "prepared/engram.safetensors")}
    assert find_problems(moved) == []


def test_what_the_fork_cannot_serve_is_refused(deepseek, dry_run):
    bundle, status = deepseek.bundle("v41", "gaudi2", 2, 2), InputError.exit_status
    for model, flags, complaint in (
        (deepseek.source("v41").folder, (), "only from rank files"),
        (deepseek.bundle("v41", "gaudi3", 4, 1), (), "on Gaudi 2"),
        (bundle, ("--tp", "4"), "is cut for --tp 2 --pp 2"),
        (bundle, ("--route", "inc"), "made without calibration"),
        (deepseek.source("v4").folder, ("--tp", "4"), "only at --tp 2 --pp 1"),
    ):
        assert complaint in dry_run(model, *flags, status=status)


def test_v3_starts_stock_vllm_gaudi_with_its_blocks_left_alone(tiny_source, tmp_path, dry_run):
    command, env, _ = dry_run(make_bundle(tiny_source("deepseek_v3"), tmp_path / "bundle", tp=4, expert_parallel=True))
    assert "--tensor-parallel-size 4 --enable-expert-parallel" in command and "--kv-cache-dtype bfloat16" in command
    assert (env["VLLM_HPU_FORCE_CHANNEL_FP8"], env["VLLM_SCALE_ADJUSTMENT"]) == ("0", "false")
