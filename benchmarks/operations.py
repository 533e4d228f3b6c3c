"""Kiln as a service: how soon `kiln up` is ready, twenty runs queued at once, and SIGKILL in every stage.

    .venv/bin/python benchmarks/operations.py [--only up queue kill]

Real Prefect, MLflow and vLLM, on a tiny random model: the model's size has no bearing on any of these. The exit
status is 1 if a goal is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import psutil
from processes import KILN, report, run_measured

from kiln.core.recipe import Recipe, changed
from kiln.serving.environment import set_library_defaults
from kiln.serving.process.ports import claim_port

QUEUED = 20
STAGES = "plan checkpoint dataset measure scales tune prepare verify benchmark gate register".split()  # noqa: SIM905
SMALL = {
    **{"data.samples": 8, "data.max_tokens": 64, "benchmark.samples": 8, "benchmark.max_tokens": 64},
    **{"benchmark.long_tokens": 256, "benchmark.continuation_tokens": 16, "benchmark.profile": "quick"},
    **{"benchmark.prompt_tokens": 8, "benchmark.output_tokens": 8, "benchmark.requests": 4},
    **{"gate.max_perplexity_ratio": 1.2, "gate.min_top1_agreement": 0.5, "gate.max_slowdown": 10},
    "gate.max_champion_kl_ratio": 3,
}
# The stage's first write to MLflow comes after some of its work and before its end.
KILLED_IN = """
import os, signal, sys
from kiln.cli.main import main
from kiln.cli.terminal import Terminal

def arm(terminal, name, started=Terminal.stage_started):
    started(terminal, name)
    if name == sys.argv[1]:
        from mlflow import MlflowClient
        from kiln.core.disk.ledger import Ledger

        die = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
        if name == "register":  # with the new version made, and the registry's lock held
            MlflowClient.set_registered_model_alias = die
        elif name == "benchmark":  # with a server up
            Terminal.progress = lambda _, done, total, unit: "(candidate)" in unit and done and die()
        else:
            MlflowClient.log_batch = MlflowClient.log_artifact = Ledger.digests = die
            Terminal.progress = lambda _, done, total, unit: done and 2 * done >= total and die()

Terminal.stage_started = arm
main(sys.argv[2:])
"""


@contextmanager
def kiln_up() -> Iterator[tuple[dict[str, str], float]]:
    start = time.perf_counter()
    command = [*KILN, "up", "--json", "--prefect-port", str(claim_port()), "--mlflow-port", str(claim_port())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as up:
        try:
            assert up.stdout
            yield json.loads(up.stdout.readline()), time.perf_counter() - start
        finally:
            up.terminate()


def queue(pages: dict[str, str], recipe: Recipe, mlflow: Any) -> bool:
    """Each has a name and limits of its own; every fourth must fail."""
    api, wanted = httpx.Client(base_url=f"{pages['prefect']}/api", trust_env=False, timeout=60), {}
    deployment = api.get("/deployments/name/release/release").json()["id"]
    for number in range(QUEUED):
        limit = 1.0 if number % 4 == 0 else 0.5 - number / 1000
        own = changed(recipe, {"name": f"queued-{number}", "gate.min_top1_agreement": limit})
        body = {"parameters": {"recipe": own.model_dump(mode="json")}}
        wanted[api.post(f"/deployments/{deployment}/create_flow_run", json=body).json()["id"]] = own
    right, start = 0, time.perf_counter()
    for flow_run, own in wanted.items():
        while (state := api.get(f"/flow_runs/{flow_run}").json()["state_type"]) in ("SCHEDULED", "PENDING", "RUNNING"):
            time.sleep(2)
        experiment = mlflow.get_experiment_by_name("kiln").experiment_id
        runs = mlflow.search_runs([experiment], f"tags.`prefect.flow_run_id` = '{flow_run}'")
        versions = [version.run_id for version in mlflow.search_model_versions(f"name = '{own.name}'")]
        passes = own.gate.min_top1_agreement < 1
        found = [
            (r.info.status, r.data.params["gate.min_top1_agreement"], r.data.tags.get("kiln.verdict")) for r in runs
        ]
        expected = [("FINISHED", str(own.gate.min_top1_agreement), "pass" if passes else "fail")]
        right += (state, found, versions) == ("COMPLETED", expected, [run.info.run_id for run in runs] * passes)
    print(f"The queue took {time.perf_counter() - start:.0f} s.")
    return report("Queued runs with right and separate records", right, "", at_least=QUEUED)


def kill_in_every_stage(recipe: Recipe, scratch: Path, mlflow: Any, stages: list[str]) -> bool:
    from kiln.core.bundle.verify import find_problems
    from kiln.core.disk.home import open_home
    from kiln.tasks.registry.versions import fetch_bundle

    def arguments(seed: int) -> list[str]:
        """Another seed gives every stage from `dataset` on new work."""
        file = scratch / "recipe.json"
        keys = {"name": "killed", "data.seed": seed, "benchmark.reuse": False}  # a tiny model's weights may not differ
        file.write_text(changed(recipe, keys).model_dump_json())
        return ["run", str(file), "--json"]

    champion, sound = run_measured([*KILN, *arguments(0)]).result["release"]["version"], 0
    for seed, stage in enumerate(stages, 1):
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        run, started = psutil.Popen([sys.executable, "-P", "-c", KILLED_IN, stage, *arguments(seed)], **quiet), set()
        while run.poll() is None:
            started |= set(run.children(recursive=True))
            time.sleep(0.2)
        left = [one for one in psutil.wait_procs(started, 30)[1] if one.status() != psutil.STATUS_ZOMBIE]
        stayed = int(mlflow.get_model_version_by_alias("killed", "champion").version) == champion
        whole = not find_problems(fetch_bundle(open_home(), "models:/killed@champion")[1])
        result = run_measured([*KILN, *arguments(seed)]).result
        champion, open_runs = (
            result["release"]["version"],
            mlflow.search_runs([result["mlflow_experiment_id"]], "status = 'RUNNING'"),
        )
        facts = {"killed": run.returncode == -9, "nothing left": not left, "champion whole": stayed and whole}
        facts |= {"next run passes": result["verdict"] == "pass", "records closed": not open_runs}
        print(f"{stage}: {facts}", flush=True)
        sound += all(facts.values())
    return report("Stages in which SIGKILL does no harm", sound, "", at_least=len(stages))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=(parts := ["up", "queue", "kill"]), default=parts)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="to kill in")
    options = parser.parse_args()
    set_library_defaults()
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from kiln.core.disk.home import open_home
    from kiln.tasks.runtime.tracking import mlflow_client
    from support.tiny_models import save_tiny_model

    with tempfile.TemporaryDirectory() as folder:
        scratch, met = Path(folder), True
        os.environ["KILN_HOME"] = str(scratch / "home")
        recipe = changed(Recipe(model=str(save_tiny_model(scratch / "model"))), SMALL)
        if "up" in options.only:
            with kiln_up() as (_, seconds):
                report("kiln up, the first time", seconds, "s")
        with kiln_up() as (pages, seconds):
            if "up" in options.only:
                met &= report("kiln up, warm", seconds, "s", at_most=40)
            if "queue" in options.only:
                met &= queue(pages, recipe, mlflow_client(open_home()))
            if "kill" in options.only:
                met &= kill_in_every_stage(recipe, scratch, mlflow_client(open_home()), options.stages)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
