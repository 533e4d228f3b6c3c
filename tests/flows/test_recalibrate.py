"""The flow `recalibrate`, step by step through the life of one model. The server is a stand-in."""

import json
import random
import time

import pytest
from filelock import FileLock

from kiln.cli.main import main
from kiln.core.errors import InputError
from kiln.core.recipe import changed
from support.edits import editing_tensors
from support.gaudi import gaudi_host

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("blank_plots")]

SECRET = "Zq7Xw"


def write_log(path, alphabet, count=40):
    generator = random.Random(path.name)
    texts = (SECRET + "".join(generator.choices(alphabet, k=60)) for _ in range(count))
    path.write_text("".join(json.dumps({"timestamp": time.time(), "body": {"prompt": text}}) + "\n" for text in texts))


def prefect_text():
    from prefect import get_client
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all()
    with get_client(sync_client=True) as client:
        logs = [log.message for offset in range(0, 4000, 200) for log in client.read_logs(offset=offset)]
        return "\n".join(
            [*logs, *(str(artifact.data) for artifact in client.read_artifacts() if "base64" not in str(artifact.data))]
        )


def test_a_release_is_made_only_for_a_reason(home, mlflow, recipe_for, own_source, tmp_path, capsys, caplog):
    from kiln.flows.recalibrate import recalibrate

    source, logs, seen = own_source("mixtral"), tmp_path / "logs", []
    logs.mkdir()
    write_log(tmp_path / "calibration.jsonl", "abcd ")
    keys = {"data__source": str(tmp_path / "calibration.jsonl"), "data__samples": 16, "schedule__min_requests": 8}
    recipe = recipe_for(
        source, name="fed", measure__device="cpu", schedule__traffic=str(logs), gate__new_model="promote", **keys
    )

    def step(action, reason, versions=None, force=False, **changes):
        with gaudi_host(tmp_path, versions=versions, busy=[]):
            result = recalibrate(changed(recipe, changes), force)
        assert (result.action, reason in "; ".join(result.reasons)) == (action, True), result.reasons
        assert not result.outcome or result.outcome.verdict == "pass", result.outcome.reasons
        seen.extend([result.mlflow_run_id, *([result.outcome.mlflow_run_id] if result.outcome else [])])
        return result

    step("release", "no champion")
    step("no traffic", "fewer than 8")
    write_log(logs / "like.log", "abcd ")
    with (logs / "like.log").open("a") as log:
        log.write('{"body": {"prompt": "' + SECRET)
    result = step("no change", "fits the champion")
    assert not result.outcome and len(result.drift.layers) == 2 and "still being written" in caplog.text
    assert len(mlflow.get_metric_history(result.mlflow_run_id, "drift/headroom_by_layer")) == 2

    write_log(logs / "like.log", "0189{}")
    assert main(["drift", "fed", "--traffic", str(logs), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["drifted"]
    result = step("release", "load has moved")
    judged = [reason for reason in result.outcome.reasons if "KL over the champion's" in reason]
    assert [reason.startswith("on fresh text") for reason in judged] == [
        False,
        False,
        True,
        True,
    ]
    assert mlflow.get_run(result.outcome.mlflow_run_id).data.tags["mlflow.parentRunId"] == result.mlflow_run_id
    step("no change", "fits the champion")

    newer = {"vllm-gaudi": "0.27.0"}
    assert "prepare" not in step("retest", "engine has changed", newer).outcome.stages
    step("no change", "fits the champion", newer)
    with editing_tensors(source) as tensors:
        tensors["model.layers.0.self_attn.q_proj.weight"][0, 0] = 0.25
    step("release", "checkpoint has changed; the recipe has changed: data.seed", newer, **{"data.seed": 7})
    assert main(["rollback", "fed"]) == 0
    step("held", "was rolled back", newer)
    with FileLock(home.running / "fed.recalibrating"):
        step("skipped", "another recalibration")

    files = [path for run in seen for path in (home.mlflow / "artifacts" / run).rglob("*") if path.is_file()]
    files += [home.mlflow / "mlflow.db", *(path for path in home.logs.rglob("*") if path.is_file())]
    texts = [path.read_bytes() for path in files if path.suffix not in (".png", ".html", ".safetensors", ".npz")]
    assert len(texts) > 50 and not any(SECRET.encode() in text for text in texts)
    assert SECRET not in (told := prefect_text()) + caplog.text and "still being written" in told


@pytest.mark.extended
def test_the_pool_that_serves_retests_when_its_engine_changes(home, mlflow, recipe_for, tmp_path):
    """This process stands in for both pools' workers."""
    from prefect import get_client

    from kiln.flows.pools import deploy_to_pools
    from kiln.flows.promote import promote
    from kiln.flows.recalibrate import recalibrate
    from kiln.flows.retest import retest

    logs, data = tmp_path / "logs", tmp_path / "calibration.jsonl"
    logs.mkdir()
    write_log(data, "abcd ")
    keys = {"data__source": str(data), "benchmark__source": "builtin:evaluation", "schedule__traffic": str(logs)}
    recipe = recipe_for(name="pooled", hand_over="promote/judges", **keys)

    def work(flow, run_id, versions=None):
        with get_client(sync_client=True) as client:
            parameters = client.read_flow_run(run_id).parameters
        hidden = data.rename(tmp_path / "on-another-host")
        with gaudi_host(tmp_path, versions=versions, busy=[]):
            result = flow(**parameters)
        hidden.rename(data)
        return result

    deploy_to_pools(recipe, "makers", "judges")
    first = recalibrate(recipe)
    assert (first.action, first.handed_over_to) == ("release", None)
    assert work(promote, first.outcome.handed_over_to).verdict == "pass"
    with pytest.raises(InputError, match="`kiln deploy` creates"):
        recalibrate(recipe)

    assert (
        deploy_to_pools(changed(recipe, {"schedule.cron": "0 3 1 1 *"}), "makers", "judges")[0]["retest/pooled"]
        == "judges"
    )
    asked, newer = recalibrate(recipe).handed_over_to, {"vllm-gaudi": "0.27.0"}
    same = work(retest, asked)
    assert (same.action, same.outcome) == ("no change", None)
    upgraded = work(retest, asked, newer)
    assert "vllm-gaudi 0.27.0" in mlflow.get_model_version_by_alias("pooled", "champion").tags["kiln.engine"]
    assert mlflow.get_run(upgraded.mlflow_run_id).data.tags["kiln.action"] == "retest"
    assert work(retest, asked, newer).action == "no change"

    other_weights = recalibrate(changed(recipe, {"quantization.scale_method": "maxabs_arbitrary"}))
    assert work(promote, other_weights.outcome.handed_over_to, newer).verdict == "pass"
    assert main(["rollback", "pooled"]) == 0
    held = work(retest, recalibrate(changed(recipe, {"gate.max_slowdown": 4})).handed_over_to, newer)
    assert (held.action, held.outcome) == ("held", None) and "gate has changed" in held.reasons[-1]


@pytest.mark.extended
def test_traffic_sets_the_context_and_must_be_judged_on(home, mlflow, recipe_for, tmp_path):
    """This process stands in for both pools' workers."""
    from prefect import get_client

    from kiln.flows.pools import deploy_to_pools
    from kiln.flows.promote import promote
    from kiln.flows.recalibrate import recalibrate

    (logs := tmp_path / "logs").mkdir()
    write_log(logs / "many.log", "abcd ", 200)
    (logs / "one.log").write_text(json.dumps({"prompt": "a rare long request " * 30}) + "\n")
    recipe = recipe_for(name="far-logs", schedule__traffic=str(logs), hand_over="promote/readers")
    deploy_to_pools(recipe, "makers", "readers")
    with get_client(sync_client=True) as client:
        parameters = client.read_flow_run(recalibrate(recipe).outcome.handed_over_to).parameters
    with gaudi_host(tmp_path, busy=[]):
        hidden = logs.rename(tmp_path / "on-another-host")
        blind = promote(**parameters)
        hidden.rename(logs)
        seeing = promote(**parameters)
    assert blind.challenger and "calibrated on traffic, and judged on none" in blind.reasons[0]
    assert (
        seeing.release
        and mlflow.get_model_version_by_alias("far-logs", "champion").tags["kiln.judged_context"] == "1024"
    )


def test_without_a_baseline_drift_is_not_ruled_out(prepare, texts, tmp_path, capsys):
    bundle = prepare(data__source=str(texts)).bundle
    write_log(log := tmp_path / "like.log", "abcd ")
    moved = texts.rename(tmp_path / "moved.jsonl")
    assert main(["drift", str(bundle), "--traffic", str(log)]) == 1
    assert "cannot be ruled out" in capsys.readouterr().err
    moved.rename(texts)
    assert main(["drift", str(bundle), "--traffic", str(log)]) == 0
