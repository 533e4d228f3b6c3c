import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.gaudi import gaudi_host

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tiny_source, tmp_path_factory):
    scratch, program = tmp_path_factory.mktemp("user"), Path(__file__).with_name("users_program.py")
    command = [sys.executable, "-P", program, tiny_source(), f"sqlite:///{scratch}/theirs.db"]
    with gaudi_host(scratch, busy=[]):  # its server boots at once, and tests/flows has the real one
        env = {name: os.environ[name] for name in os.environ.keys() - {"PREFECT_API_URL", "MLFLOW_TRACKING_URI"}}
        env["KILN_HOME"] = f"{scratch}/home"
        done = subprocess.run(command, env=env, cwd=scratch, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "never awaited" not in done.stderr
    return json.loads(done.stdout)


def test_under_a_running_event_loop_a_refusal_is_a_result(seen):
    found = seen["notebook"]
    assert (found["passed"], found["verdict"]) == (False, "fail") and "perplexity" in " ".join(found["reasons"])


def test_afterwards_the_callers_prefect_and_mlflow_are_as_they_were(seen):
    assert seen["left_behind"] == [[], None, False]


def test_in_the_users_flow_it_is_a_subflow_and_a_child_of_their_mlflow_run(seen):
    assert seen["subflow"] == {
        "verdict": "fail",
        "state": "Refused",
        "is_subflow": True,
        "is_child_run": True,
        "experiment": "training",
        "own_metrics": {"released": 0},
    }
