"""`kiln` as a user types it: a process of its own, outside the repository, with nothing configured."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import httpx
import psutil
import pytest
from mlflow import MlflowClient

from kiln.cli.main import main
from kiln.serving.process.ports import LOOPBACK, claim_port
from support.processes import survivors
from support.tiny_models import LLAMA_405B

KILN = Path(sys.executable).with_name("kiln")
RECIPE = """
name: tiny
data: {samples: 4, max_tokens: 64}
benchmark: {samples: 4, max_tokens: 64, prompt_tokens: 8, output_tokens: 4, requests: 2, concurrency: 2,
            long_tokens: 256, continuation_tokens: 16, profile: quick}
gate: {max_perplexity_ratio: 1.1, min_top1_agreement: 0.5}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_source):
    folder = tmp_path_factory.mktemp("a user's folder")
    (folder / "recipe.yaml").write_text(f"model: {tiny_source()}{RECIPE}")
    return folder


@contextmanager
def started(folder, *arguments, **variables):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "MLFLOW_"))}
    env |= {"KILN_HOME": str(folder / "home"), **variables}
    command = [KILN, *map(str, arguments)]
    with (
        tempfile.NamedTemporaryFile() as log,  # a pipe that nobody reads would fill, and stop the process
        subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        process.read_errors = Path(log.name).read_text
        try:
            yield process
        finally:
            process.kill()


def kiln(folder, *arguments, status=0, **variables):
    with started(folder, *arguments, **variables) as process:
        output, errors = process.communicate(timeout=900)[0], process.read_errors()
    assert process.returncode == status and "Traceback" not in errors, errors
    return output


def interrupt(process):
    """Ctrl-C. Returns the standard error, once Kiln and all that it had started have ended."""
    children = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=120)
    assert children and survivors(children, timeout_s=2) == []
    return process.read_errors()


def mlflow_run(folder, name):
    client = MlflowClient(f"sqlite:///{folder}/home/mlflow/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("kiln").experiment_id], f"params.name = '{name}'")
    return client, run


def test_help_imports_nothing_heavy():
    script = "import sys; from kiln.cli.main import build_parser; build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "prefect", "mlflow", "pydantic", "numpy", "transformers"} & set(loaded.split())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "no/such/folder"], "The model no/such/folder was not found"),
        (["--data", "missing.jsonl"], "missing.jsonl"),
        (["--tp", "3"], "sizes that fit: 1, 2, 4"),
        (["--port", "BUSY"], "Address already in use"),
        (["--output", "."], "is not a bundle"),
        (["--until", "plan", "--eval-data", "missing.csv"], "missing.csv"),
    ],
)
def test_bad_input_gives_one_message(folder, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(folder)
    with mock.patch.dict(os.environ, KILN_HOME=str(folder / "home")), socket.create_server((LOOPBACK, 0)) as holder:
        arguments = [str(holder.getsockname()[1]) if word == "BUSY" else word for word in arguments]
        assert main(["run", "recipe.yaml", "--json", *arguments]) == 2
    captured = capsys.readouterr()
    assert captured.err.count("Error: ") == 1 and "Traceback" not in captured.err
    assert message in json.loads(captured.out)["error"]


@pytest.mark.slow
@pytest.mark.extended
def test_ctrl_c_leaves_no_server_no_bundle_and_a_failed_run(folder):
    with started(
        folder, "run", "recipe.yaml", "--name", "stopped", "--samples", "48", "--output", "stopped"
    ) as process:
        while not list(folder.glob("home/logs/*/original.log")):
            assert process.poll() is None, process.read_errors()
            time.sleep(0.02)
        errors = interrupt(process)
    assert process.returncode == 130 and errors.endswith("Interrupted.\n") and "Traceback" not in errors, errors
    assert not list(folder.glob("*stopped*"))
    assert mlflow_run(folder, "stopped")[1].info.status == "FAILED"


@pytest.fixture(scope="module")
def summary(folder):
    """What `kiln run` prints for a release on real vLLM, on a host without a network."""
    return kiln(folder, "run", "recipe.yaml", "--output", "bundle", KILN_TEST_ASKED_HOSTS=str(folder / "hosts"))


@pytest.mark.slow
def test_a_release_and_its_export_ask_for_no_other_host(folder, summary):
    flags = ["models:/tiny@champion", "--output", "export", "--weights", "export/weights"]
    kiln(folder, "export", *flags, KILN_TEST_ASKED_HOSTS=str(folder / "hosts"))
    assert (folder / "export" / "weights" / "config.json").exists()
    assert {LOOPBACK} <= set((folder / "hosts").read_text().split()) <= {LOOPBACK, "::1", "localhost"}


@pytest.mark.slow
def test_a_release_says_what_it_made_and_what_comes_next(folder, summary):
    serve = "serve models:/tiny@champion"
    for words in ("PASS", "not Gaudi figures", str(folder / "bundle"), serve, "Prefect and MLflow"):
        assert words in summary


@pytest.mark.slow
def test_a_release_is_judged_on_fp8_that_vllm_serves(folder, summary):
    client, run = mlflow_run(folder, "tiny")
    champion = client.get_model_version_by_alias("tiny", "champion")
    assert (champion.run_id, champion.tags["kiln.backend"]) == (run.info.run_id, "cpu")
    assert 0.5 < run.data.metrics["quality/top1_agreement"] < 1  # 1 would mean that no FP8 was served
    for name in ("ttft_ms", "tpot_ms", "output_tokens_per_s"):
        assert run.data.metrics[f"speed_cpu/candidate_{name}"] > 0
    (log,) = folder.glob(f"home/mlflow/**/{run.info.run_id}/**/servers/candidate/server.log")
    assert "/v1/completions" in log.read_text()


@pytest.mark.slow
@pytest.mark.extended
def test_the_champion_is_served_and_its_server_ends_with_a_killed_kiln(folder, summary):
    with started(folder, "serve", "models:/tiny@champion", "--port", claim_port(), "--json") as server:
        ready = json.loads(server.stdout.readline())
        assert "url" in ready, server.read_errors()
        messages = [{"role": "user", "content": "Hello"}]
        request = {"model": "tiny", "messages": messages, "max_tokens": 3, "ignore_eos": True}
        answer = httpx.post(f"{ready['url']}/chat/completions", json=request, timeout=120, trust_env=False).json()
        assert answer["usage"]["completion_tokens"] == 3

        children = psutil.Process(server.pid).children(recursive=True)
        server.kill()
        assert len(children) >= 3 and survivors(children, timeout_s=60) == []


@pytest.mark.slow
@pytest.mark.extended
def test_a_405b_model_is_planned_from_its_config(folder):
    (folder / "large").mkdir()
    (folder / "large" / "config.json").write_text(json.dumps(LLAMA_405B))
    summary = kiln(folder, "run", "--model", "large", "--until", "plan", "--tp", "4")
    assert "405.85 billion parameters" in summary and "does NOT fit" in summary and "--tp 8" in summary


@pytest.mark.slow
@pytest.mark.extended
def test_calibrate_takes_the_flags_of_intels_script(folder, tiny_source):
    (folder / "texts.csv").write_text("System_Prompt;Question\nBe brief.;What is FP8?\nBe kind.;Why is the sky blue?\n")
    model = tiny_source("mixtral")
    kiln(
        folder, "calibrate", "-m", model, "-d", "texts.csv", "-o", "inc", "-b", 2, "-l", 2, "-t", 4, "-r", 2, "-u", "-e"
    )
    nodes = json.loads((folder / "inc" / model.name / "g2" / "inc_output_hooks_maxabs_1_2.json").read_text())["Nodes"]
    assert sum(".w2_list." in name for name in nodes) == 2 * 2  # two layers, and half of four experts
