"""Run the examples of the walk-through and of the Python page, in a folder where their models' names are tiny ones."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kiln.core.recipe import DEMO
from support.manual import ROOT, blocks
from support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

WALKTHROUGH, PYTHON = (blocks(ROOT / "docs" / name) for name in ("walkthrough.md", "python.md"))
NEXT_VERSION, BRANCHING = "8. Release the next version", "Releasing, and branching on a refusal"
SERVING = ("4. Serve it", "Serving and benchmarking")
EXTENDED = (*SERVING, NEXT_VERSION)  # each boots more servers
# A tiny model's random logits lie close together, so FP8 changes the top one often.
QUICK = {
    "data.samples": 4,
    "data.max_tokens": 64,
    "benchmark.samples": 4,
    "benchmark.max_tokens": 64,
    "benchmark.long_samples": 1,
    "benchmark.long_tokens": 256,
    "benchmark.continuation_tokens": 16,
    "benchmark.profile": "quick",
    "benchmark.prompt_tokens": 8,
    "benchmark.output_tokens": 4,
    "benchmark.requests": 2,
    "benchmark.concurrency": 2,
    "gate.max_perplexity_ratio": 1.1,
    "gate.min_top1_agreement": 0.5,
    "gate.min_greedy_agreement": 0.1,
    "gate.max_slowdown": 3,  # tests run on a busy machine
}


def steps_of(block, settings=None):
    step = {
        "heading": block.heading,
        "language": block.language,
        "code": block.code,
        "settings": QUICK | (settings or {}),
    }
    if block.language == "python":
        return [step | {"language": "notebook"} if block.heading == "In a notebook" else step]
    if block.language != "sh":
        return []
    commands = re.findall(r"^(?:kiln|curl) .*(?:\n .*)*", block.code, re.MULTILINE)  # the install is done already
    return [step | {"code": command} for command in commands]


STEPS = [step for block in (*WALKTHROUGH, *PYTHON) if block.heading not in EXTENDED for step in steps_of(block)]


def follow(folder, steps):
    (folder / "steps.json").write_text(json.dumps(steps))
    env = {name: value for name, value in os.environ.items() if name not in ("PREFECT_API_URL", "MLFLOW_TRACKING_URI")}
    command = [sys.executable, "-P", Path(__file__).with_name("reader.py"), "steps.json", "results.json"]
    env |= {"KILN_HOME": str(folder / "home"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def folder(tiny_source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    for model in (DEMO.model, "HuggingFaceTB/SmolLM2-1.7B-Instruct", "checkpoints/final"):
        shutil.copytree(tiny_source(), folder / model)
    code, generator = {block.language: block.code for block in WALKTHROUGH}, random.Random(0)
    rows = ({"text": "".join(generator.choices("abcdefgh ij,.", k=80))} for _ in range(16))
    (folder / "requests.jsonl").write_text(code["json"] + "".join(json.dumps(row) + "\n" for row in rows))
    (folder / "recipe.yaml").write_text(code["yaml"])
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return follow(folder, STEPS)


@pytest.fixture(scope="module")
def shown(results):
    """Heading -> what its last example printed."""
    return {step["heading"]: result["shown"] for step, result in zip(STEPS, results, strict=True)}


@pytest.mark.parametrize("index", range(len(STEPS)), ids=[step["heading"] for step in STEPS])
def test_the_example_runs(results, index):
    assert results[index]["status"] == 0, f"{STEPS[index]['code']}\n{results[index]['shown']}"


@pytest.mark.parametrize("block", [one for one in WALKTHROUGH if one.language == "text"], ids=lambda one: one.heading)
def test_the_output_on_the_page_has_the_stages_and_labels_of_a_real_run(shown, block):
    def outline(text):
        return re.findall(r"^\+ \w+|^[A-Z]+:|^Planned|^  [A-Z]\w+(?=  )|^  Registry", text, re.MULTILINE)

    real = [part for part in outline(shown[block.heading]) if part != "  Prefect"]  # the reader's own server
    assert outline(block.code) == real and real


def test_the_examples_do_what_the_pages_say(shown):
    assert "support-bot, version 1, is the champion" in shown["6. Release it"]
    assert "PASS" in shown["7. Judge it on a Gaudi"]
    assert "The champion is models:/support-bot@champion" in shown[BRANCHING]
    assert re.search(r"^pass .*report\.html$", shown["In a notebook"], re.MULTILINE)
    assert "Released: True" in shown["After training, in your own flow"]


@pytest.mark.extended
def test_what_was_made_is_served(folder, results):
    steps = [step for block in (*WALKTHROUGH, *PYTHON) if block.heading in SERVING for step in steps_of(block)]
    _, answer, script = found = follow(folder, steps)
    assert [one["status"] for one in found] == [0, 0, 0], found
    assert json.loads(answer["shown"])["usage"]["completion_tokens"] > 0
    assert float(script["shown"].rpartition("Perplexity:")[2]) > 1


@pytest.mark.extended
def test_a_new_model_waits_and_a_refusal_takes_the_other_branch(folder, results):
    save_tiny_model(folder / "checkpoints" / "next", seed=1)
    branching = next(block for block in PYTHON if block.heading == BRANCHING)
    steps = [
        *steps_of(branching, {"model": "checkpoints/next"}),
        *(step for block in WALKTHROUGH if block.heading == NEXT_VERSION for step in steps_of(block)),
        *steps_of(branching, {"name": "strict", "gate.max_kl": 1e-9}),
    ]
    waits, run, approve, rollback, refused = follow(folder, steps)
    assert [one["status"] for one in (waits, run, approve, rollback, refused)] == [0, 3, 0, 0, 0]
    assert "Version 2 waits for approval" in waits["shown"] and "needs approval" in run["shown"]
    assert "version 1" in rollback["shown"].lower() and "Refused: ['KL is" in refused["shown"]
