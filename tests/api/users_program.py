"""A user's program, which calls `release` in each of the ways that it may. It prints what it saw, as JSON."""

import asyncio
import json
import os
import sys

from kiln.api import load_recipe, release

model, mlflow_uri = sys.argv[1:]
QUICK = {
    "benchmark.samples": 4,
    "benchmark.max_tokens": 32,
    "benchmark.long_samples": 0,
    "benchmark.long_tokens": 64,
    "benchmark.continuation_tokens": 4,
    "benchmark.profile": "quick",
    "benchmark.prompt_tokens": 8,
    "benchmark.output_tokens": 4,
    "benchmark.requests": 2,
    "benchmark.concurrency": 2,
    "gate.max_perplexity_ratio": 0.5,
}
recipe, seen = load_recipe(None, QUICK, model=model, preset="intel", device="cpu", samples=4, max_tokens=32), {}


async def notebook_cell():
    return release(recipe)


refused = asyncio.run(notebook_cell())  # the first call imports Prefect
seen["notebook"] = {"passed": refused.passed, "verdict": refused.verdict, "reasons": refused.reasons}

import mlflow  # noqa: E402
from prefect import flow, get_client, task  # noqa: E402
from prefect.runtime import flow_run  # noqa: E402
from prefect.settings import get_current_settings  # noqa: E402

from kiln.api.session import session  # noqa: E402

variables = [name for name in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI") if name in os.environ]
seen["left_behind"] = [variables, get_current_settings().api.url, mlflow.is_tracking_uri_set()]


@task
def train():
    return model


@flow
def train_and_release():
    with mlflow.start_run() as training:
        outcome = release(recipe, model=train())
        mlflow.log_metric("released", outcome.passed)
    ours = mlflow.get_run(outcome.mlflow_run_id)
    with get_client(sync_client=True) as client:
        subflow = client.read_flow_run(ours.data.tags["prefect.flow_run_id"])
        caller = client.read_task_run(subflow.parent_task_run_id).flow_run_id
    return {
        "verdict": outcome.verdict,
        "state": subflow.state_name,
        "is_subflow": str(caller) == flow_run.id,
        "is_child_run": ours.data.tags["mlflow.parentRunId"] == training.info.run_id,
        "experiment": mlflow.get_experiment(ours.info.experiment_id).name,
        "own_metrics": mlflow.get_run(training.info.run_id).data.metrics,
    }


with session(runs_stages=False):  # a second server, on another port, which stands for the user's own
    mlflow.set_tracking_uri(mlflow_uri)
    mlflow.set_experiment("training")
    seen["subflow"] = train_and_release()
print(json.dumps(seen))
