"""The launches for DeepSeek on Gaudi. Neither a card nor the fork is here, so they are printed, or start a stand-in."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from kiln.api import serve
from kiln.cli.main import main
from kiln.core.bundle import manifest as manifests
from kiln.core.bundle.deepseek_v4.view import view_of
from kiln.core.bundle.verify import find_problems
from kiln.core.checkpoint.deepseek.prepared import Prepared
from kiln.core.disk.files import file_sha256
from kiln.core.errors import InputError, KilnError
from kiln.serving import engine_python
from kiln.serving.backends import BACKENDS, find_engine
from support.bundles import make_bundle
from support.edits import editing_json
from support.gaudi import gaudi_host
from support.plugin import AS_PUBLISHED
from support.tiny_models import save_tiny_model

BRIDGE = "VLLM_HPU_TP2_FUSED_AR_NORM_BRIDGE"
SIDECARS = {"WO_A": "wo_a_fp8", "ATTN_DENSE": "attention_dense_fp8", "ENGRAM": "engram_fp8"}
# Logs the variables that the fork's workers would get: the profile's win over its own, and the settings' over both.
LAUNCHER = """
import json, os, sys
from made_up_server import Behaviour, make_server
flags = dict(zip(sys.argv, sys.argv[1:]))
env = dict(os.environ)
for name in ("--runtime-profile", "--settings") if "--runtime-profile" in flags else ():
    env |= json.load(open(flags[name]))["environment"]
shown = {name: value for name, value in env.items() if name.startswith(("VLLM_HPU", "HABANA", "DSV41", "PYTHONSAFE"))}
print(json.dumps({"model": sys.argv[1], "env": shown}), flush=True)
make_server(Behaviour(), int(flags["--port"])).serve_forever()
"""


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """A host with cards, whose vllm-gaudi is the fork, built without git's tags."""
    (entry_points := tmp_path / "fork" / "vllm_gaudi" / "entrypoints").mkdir(parents=True)
    (entry_points.parent / "__init__.py").touch()
    (entry_points / "deepseek_v41.py").write_text(LAUNCHER)
    monkeypatch.syspath_prepend(tmp_path / "fork")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "fork"), prepend=os.pathsep)
    with gaudi_host(tmp_path, versions={"vllm-gaudi": "0.1.dev1"}):
        yield entry_points


@pytest.fixture
def profile(tmp_path, monkeypatch):
    """One that names other cards, and another model's sidecars."""
    others = {f"VLLM_HPU_DSV41_{name}_FP8_SIDECAR": "/another/model" for name in SIDECARS}
    environment = {BRIDGE: "/lib/bridge.so", "HABANA_VISIBLE_MODULES": "0,1,2,3", **others}
    (path := tmp_path / "runtime.json").write_text(json.dumps({"environment": environment}))
    monkeypatch.setenv("KILN_FORK_PROFILE", str(path))
    return path


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that checking a bundle reads."""
    names, hash_all = [], manifests.files_sha256
    monkeypatch.setattr(manifests, "files_sha256", lambda paths: names.extend(paths) or hash_all(paths))
    return names


def started(bundle, tmp_path):
    shutil.rmtree(tmp_path / "home" / "logs", ignore_errors=True)
    with serve(bundle):
        (log,) = (tmp_path / "home" / "logs").glob("serve-*/server.log")
    return json.loads(log.read_text().splitlines()[0])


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


def test_v41_starts_the_forks_launcher_on_the_prepared_folder(deepseek, dry_run, tmp_path):
    bundle = deepseek.bundle("v41", "gaudi2", 2, 2)
    command, env, note = dry_run(bundle, "--", "--no-v2")
    view = view_of(bundle, tmp_path / "home" / "cache", check_files=False)
    assert f"-m vllm_gaudi.entrypoints.deepseek_v41 {view}/prepared --host 127.0.0.1 --port 8000" in command
    assert "--tensor-parallel-size 2 --pipeline-parallel-size 2 --no-v2 --settings " in command
    assert (env["GC_KERNEL_PATH"], env["HABANA_VISIBLE_MODULES"]) == (None, "0,1,2,3")
    assert "has not been run on Kiln's files" in note


def test_v4_starts_the_forks_launcher_on_the_original(deepseek, dry_run):
    source, bundle = deepseek.source("v4").folder, deepseek.bundle("v4", "gaudi2", 1, 1)
    for model in (source, bundle):
        command, env, _ = dry_run(model)
        assert "--settings" not in command and env["KILN_MODULES"] == "0,1"
        assert Path(env["PYTHONPATH"].split(os.pathsep)[0], "kiln_gaudi.py").is_file()
        assert f"-m vllm_gaudi.entrypoints.deepseek_v4 {source} " in command and "--tensor-parallel-size 2" in command
    assert f"vllm.entrypoints.cli.main serve {bundle} " in dry_run(bundle, backend="cpu")[0]


def test_a_moved_v41_is_served_from_links_with_paths_that_hold(deepseek, dry_run, tmp_path):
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
        (deepseek.source("v4").folder, ("--", "--max-model-len", "513"), "up to 512 tokens"),
        (bundle, ("--max-model-len", "512"), "--max-model-len above 512"),
        (bundle, ("--", "--max-model-len=512"), "--max-model-len above 512"),
        (bundle, ("--", "--settings", "own.json"), "set KILN_FORK_PROFILE"),
        (bundle, ("--", "--runtime-profile", str(bundle / "absent.json")), "is no runtime profile"),
        (bundle, ("--", "--runtime-profile", str(bundle / "config.json")), "is no runtime profile"),
    ):
        assert complaint in dry_run(model, *flags, status=status)
    assert "--max-model-len 513 --settings" in dry_run(bundle, "--max-model-len", "513")[0]


@pytest.mark.parametrize("has_profile", [True, False])
def test_workers_get_the_leased_cards_and_the_bundles_sidecars(
    deepseek, fork, profile, tmp_path, monkeypatch, has_profile
):
    monkeypatch.setenv("HABANA_VISIBLE_MODULES", "3,4,5,6,7")
    monkeypatch.setenv("DSV41_RUN_EVIDENCE", "/left/over")
    if not has_profile:
        monkeypatch.delenv("KILN_FORK_PROFILE")
        monkeypatch.setenv(BRIDGE, "/lib/bridge.so")
        monkeypatch.setenv("VLLM_HPU_DSV41_WO_A_FP8_SIDECAR", "/another/model")
    seen = started(deepseek.bundle("v41", "gaudi2", 2, 2), tmp_path)
    own = {f"VLLM_HPU_DSV41_{key}_FP8_SIDECAR": f"{seen['model']}/sidecars/{name}" for key, name in SIDECARS.items()}
    assert seen["env"] == {BRIDGE: "/lib/bridge.so", "HABANA_VISIBLE_MODULES": "4,5,6,7", "PYTHONSAFEPATH": "1", **own}
    assert all(Path(folder, "manifest.json").is_file() for folder in own.values())


def test_a_host_that_cannot_start_the_fork_is_refused_before_any_hashing(deepseek, fork, dry_run, hashed, tmp_path):
    bundle = deepseek.bundle("v41", "gaudi2", 2, 2)
    hashed.clear()
    for complaint in ("Set KILN_FORK_PROFILE", "has no vllm_gaudi.entrypoints.deepseek_v41"):
        assert complaint in dry_run(bundle)[2]
        with pytest.raises(InputError, match=complaint):
            started(bundle, tmp_path)
        (fork / "deepseek_v41.py").unlink(missing_ok=True)
    assert hashed == []


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_the_fork_is_known_by_its_entry_point_and_not_its_version(fork, tmp_path, monkeypatch, is_elsewhere):
    if is_elsewhere:
        (python := tmp_path / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
        python.chmod(0o755)
        monkeypatch.setenv("KILN_VLLM_PYTHON", str(python))
        sys.path.remove(str(tmp_path / "fork"))
    assert "vllm-gaudi 0.1.dev1" in find_engine("hpu", "gaudi2", 4).software
    assert ["is the fork" in warning for warning in BACKENDS["hpu"].warnings()] == [True]
    (fork / "deepseek_v41.py").unlink()
    engine_python._ask.cache_clear()
    with pytest.raises(InputError, match="too old"):
        find_engine("hpu", "gaudi2", 4)


def test_another_runtime_gets_other_graphs(deepseek, profile, dry_run):
    def graphs():
        return dry_run(deepseek.bundle("v41", "gaudi2", 2, 2))[1]["PT_HPU_RECIPE_CACHE_CONFIG"]

    first, again = graphs(), graphs()
    with editing_json(profile) as content:
        content["additional_libraries"] = [{"path": "/lib/compiler.so", "sha256": "new"}]
    assert first == again != graphs()


def test_a_bundle_is_hashed_once_and_never_written_to(deepseek, fork, profile, dry_run, hashed, tmp_path):
    bundle = shutil.copytree(deepseek.bundle("v41", "gaudi2", 2, 2), tmp_path / "bundle")
    before = {path: path.stat().st_ctime_ns for path in (bundle, *bundle.rglob("*"))}
    hashed.clear()
    unchecked = Path(dry_run(bundle)[0].partition("deepseek_v41 ")[2].split()[0])
    assert not hashed and "inode" not in (unchecked / "manifest.json").read_text()
    assert not list(unchecked.glob("*identity*"))

    prepared = Path(started(bundle, tmp_path)["model"])
    assert prepared.resolve().is_relative_to(tmp_path / "home")
    assert hashed.count("prepared/engram.safetensors") == hashed.count("prepared/pp1-tp1.safetensors") == 1
    assert before == {path: path.stat().st_ctime_ns for path in (bundle, *bundle.rglob("*"))}
    records = Prepared(prepared).manifest["rank_files"].values()
    stats = [(bundle / "prepared" / record["file"]).stat() for record in records]
    assert [(one["inode"], one["mtime_ns"]) for one in records] == [(one.st_ino, one.st_mtime_ns) for one in stats]
    stat = (tables := bundle / "prepared" / "engram.safetensors").stat()
    assert json.loads((prepared / "engram.safetensors.host-identity.json").read_text()) == {
        "file": str(tables),
        "inode": stat.st_ino,
        "mtime_ns": stat.st_mtime_ns,
        "bytes": stat.st_size,
        "sha256": file_sha256(tables),
    }

    hashed.clear()
    (bundle / "README.md").write_text("Mine now.")
    assert started(bundle, tmp_path)["model"] == str(prepared) and hashed == []
    assert f" {prepared} " in dry_run(bundle)[0]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("prepared/pp0-tp1.safetensors", "pp0-tp1.safetensors does not match its hash"),
        ("prepared/engram.safetensors", "engram.safetensors does not match its hash"),
        ("prepared/stray.py", "stray.py is not in the manifest"),
        ("manifest.json", "does not match its checksum"),
    ],
)
def test_a_change_after_the_first_start_is_found(deepseek, tmp_path, name, complaint):
    bundle = shutil.copytree(deepseek.bundle("v41", "gaudi2", 2, 2), tmp_path / "bundle")
    view_of(bundle, tmp_path, check_files=True)
    if (path := bundle / name).suffix == ".safetensors":  # with its size and time kept
        stat, content = path.stat(), path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    elif path.exists():
        with editing_json(path) as manifest:
            manifest["launch"]["max_num_seqs"] = 3
    else:
        path.touch()
    view_of(bundle, tmp_path, check_files=False)
    with pytest.raises(KilnError, match=complaint):
        view_of(bundle, tmp_path, check_files=True)


def test_v3_starts_stock_vllm_gaudi_with_its_blocks_left_alone(tmp_path, dry_run):
    source = save_tiny_model(tmp_path / "source", "deepseek_v3", **AS_PUBLISHED["deepseek_v3"])
    command, env, _ = dry_run(make_bundle(source, tmp_path / "bundle", tp=4, expert_parallel=True))
    assert "--tensor-parallel-size 4 --enable-expert-parallel" in command and "--kv-cache-dtype bfloat16" in command
    assert (env["VLLM_HPU_FORCE_CHANNEL_FP8"], env["VLLM_SCALE_ADJUSTMENT"]) == ("0", "false")
