import os
import subprocess
import sys

import pytest

SCRIPT = """
import time
from uuid import UUID
from starlette.testclient import TestClient
from kiln.serving.environment import set_library_defaults
from kiln.tasks.servers.prefect_app import create_app

set_library_defaults()
app = create_app()
from prefect.server.events import triggers

def while_checking(method, path, **body):
    lock = triggers._automations_lock()  # which Prefect's periodic check holds
    client.portal.call(lock.acquire)
    answer = client.request(method, f"/api/automations/{path}", **body).raise_for_status()
    client.portal.call(lock.release)
    return answer

def until_loaded(*ids):
    while list(triggers.automations_by_id) != list(map(UUID, ids)):
        time.sleep(0.02)

with TestClient(app, base_url="http://127.0.0.1") as client:
    trigger = {"type": "event", "posture": "Reactive", "expect": ["kiln.release.*"]}
    made = while_checking("POST", "", json={"name": "one", "trigger": trigger, "actions": [{"type": "do-nothing"}]})
    until_loaded(made.json()["id"])
    while_checking("DELETE", made.json()["id"])
    until_loaded()
"""


@pytest.mark.slow
@pytest.mark.extended
def test_automations_change_while_prefect_checks_them(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= {
        "PREFECT_HOME": str(tmp_path),
        "PREFECT_SERVER_MEMO_STORE_PATH": str(tmp_path / "memo.toml"),
        "PREFECT_UI_ENABLED": "false",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",  # or the check itself would load them
    }
    subprocess.run([sys.executable, "-P", "-c", SCRIPT], env=env, check=True, timeout=120)
