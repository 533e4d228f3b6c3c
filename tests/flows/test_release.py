"""The whole flow on a tiny model, with real Prefect and MLflow. `kiln run` has it with real vLLM, in tests/cli."""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from kiln.core.bundle.manifest import read_manifest
from kiln.core.bundle.verify import find_problems
from kiln.core.errors import KilnError
from kiln.core.host.accelerators import find_cards
from kiln.serving.launch import build_launch
from support.gaudi import gaudi_host

pytestmark = pytest.mark.slow

FIRST = {"name": "tiny", "quantization__preset": "tuned", "data__seed": 5}  # samples whose plots are in no cache
STAGES = [
    "plan",
    "checkpoint",
    "dataset",
    "measure",
    "scales",
    "tune",
    "prepare",
    "verify",
    "benchmark",
    "gate",
    "register",
]


@pytest.fixture(scope="module")
def first(release_on_gaudi):
    return release_on_gaudi(**FIRST)


def artifacts(mlflow, run_id):
    root = Path(mlflow.download_artifacts(run_id, ""))
    return {path.relative_to(root).as_posix(): path for path in root.rglob("*") if path.is_file()}


def test_a_sound_model_becomes_the_champion(first, mlflow, home):
    from kiln.tasks.registry.versions import fetch_bundle

    assert (first.verdict, first.backend, list(first.stages)) == ("pass", "hpu", STAGES)
    champion = mlflow.get_model_version_by_alias("tiny", "champion")
    assert (champion.run_id, champion.tags["kiln.backend"]) == (first.mlflow_run_id, "hpu")
    _, registered = fetch_bundle(home, "models:/tiny@champion")
    assert registered != first.bundle and find_problems(registered) == []
    assert read_manifest(registered).verification.verdict == "pass"


def test_mlflow_holds_the_recipe_the_figures_and_the_files(first, mlflow):
    run = mlflow.get_run(first.mlflow_run_id)
    assert (run.info.status, run.data.params["data.samples"]) == ("FINISHED", "4")
    assert run.data.metrics["quality/perplexity_ratio"] == first.figures.quality.perplexity_ratio
    speeds = {f"speed_hpu/candidate_{name}" for name in ("ttft_ms", "tpot_ms", "output_tokens_per_s")}
    assert all(run.data.metrics[key] > 0 for key in speeds | {"seconds/measure", "seconds/benchmark"})
    files = artifacts(mlflow, first.mlflow_run_id)
    assert files.keys() >= {"manifest.json", "measurements/statistics.safetensors", "scales/scales.csv"}
    assert files["plots/ranges.png"].read_bytes().startswith(b"\x89PNG")


def test_prefect_tracks_one_task_for_each_stage(first, mlflow):
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter

    flow_run = FlowRunFilter(id={"any_": [mlflow.get_run(first.mlflow_run_id).data.tags["prefect.flow_run_id"]]})
    deadline, completed = time.monotonic() + 60, set()
    with get_client(sync_client=True) as client:
        while completed != set(STAGES) and time.monotonic() < deadline:  # states arrive in the background
            completed = {
                task.name for task in client.read_task_runs(flow_run_filter=flow_run) if task.state.is_completed()
            }
            time.sleep(0.2)
    assert completed == set(STAGES)


def test_a_rerun_boots_no_server_and_adds_no_version(first, release_on_gaudi):
    again = release_on_gaudi(**FIRST)
    assert [name for name, stage in again.stages.items() if not stage.cached] == ["plan", "verify", "gate"]
    assert (again.release, again.figures) == (first.release, first.figures)


@pytest.mark.extended
def test_wrecked_scales_do_not_pass(first, run_release, mlflow, texts, monkeypatch):
    from kiln.tasks import scales

    def wrecked(*args):
        chosen = compute_scales(*args)
        for name in (name for name in chosen.tensors if name.endswith("input_scale")):
            chosen.tensors[name].fill_(2**-20)  # aligned on Gaudi 3, so only the benchmark can object
        return chosen

    compute_scales = scales.compute_scales
    monkeypatch.setattr(scales, "compute_scales", wrecked)
    outcome = run_release(name="tiny", target="gaudi3", data__source=str(texts))
    assert (outcome.verdict, outcome.release) == ("fail", None)
    assert any("top-1 agreement" in reason and "must be at least 0.5" in reason for reason in outcome.reasons)
    assert int(mlflow.get_model_version_by_alias("tiny", "champion").version) == first.release.version
    assert read_manifest(outcome.bundle).verification.verdict == "fail"


def test_with_a_gaudi_the_flow_boots_vllm_gaudi(run_release, mlflow, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANT_CONFIG", "left over from another job")
    with gaudi_host(tmp_path, "GAUDI2"):
        outcome = run_release(name="on-cards", measure__device="cpu", serving__tp=2, quantization__kv_cache="fp8")
    assert (outcome.backend, outcome.target, outcome.engine.hardware) == ("hpu", "gaudi2", "2 x Gaudi 2")
    files = artifacts(mlflow, outcome.mlflow_run_id)
    original, candidate = (
        json.loads(files[f"servers/{role}/server.log"].read_text().partition("\n")[0])
        for role in ("original", "candidate")
    )
    assert "fp8_inc" in candidate["arguments"] and "fp8_inc" not in original["arguments"]
    assert candidate["env"] == {
        "QUANT_CONFIG": None,
        "VLLM_SCALE_ADJUSTMENT": "false",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "KILN_CPU_TARGET": None,
    }
    assert mlflow.get_model_version_by_alias("on-cards", "champion").tags["kiln.backend"] == "hpu"


@pytest.mark.hpu
def test_on_a_real_gaudi(run_release):
    if not find_cards():
        pytest.skip("this host has no Gaudi")
    outcome = run_release(name="on-a-real-card", serving__backend="hpu")
    assert (outcome.backend, outcome.verdict) == ("hpu", "pass")


def test_a_server_that_cannot_boot_fails_the_run_with_its_cause(run_release, mlflow, monkeypatch, own_source):
    from kiln.tasks.benchmarking import served_model

    dying = [sys.executable, "-c", "raise MemoryError('no room for the cache')", "model", "--host"]
    monkeypatch.setattr(served_model, "build_launch", lambda *args: replace(build_launch(*args), command=dying))
    with pytest.raises(KilnError, match="no room for the cache"):
        run_release(own_source("qwen2"), name="dies")
    (run,) = mlflow.search_runs([mlflow.get_experiment_by_name("kiln").experiment_id], "params.name = 'dies'")
    assert run.info.status == "FAILED" and "no room" in run.data.tags["kiln.error"]
    assert "servers/original/server.log" in artifacts(mlflow, run.info.run_id)
