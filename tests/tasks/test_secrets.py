import json
import sys
from urllib.parse import quote, quote_plus

import pytest

from kiln.core import secrets
from kiln.core.secrets import without_login, without_secrets
from kiln.serving.process.server import Launch, Server
from support.webhook import until

PASSWORDS = ["p@ss/w?rd#x", "two words", "100%25sure", "back\\slash'\"", "pässwörd€", "abc"]
VARIABLES = {
    "MLFLOW_TRACKING_URI": "postgresql://me:{}@db/mlflow",
    "PREFECT_API_URL": "https://me:{}@prefect/api",
    "PREFECT_API_AUTH_STRING": "me:{}",
    **dict.fromkeys(["MLFLOW_TRACKING_PASSWORD", "PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"], "{}"),
    **dict.fromkeys(["HF_TOKEN", "VLLM_API_KEY", "PREFECT_API_KEY", "MLFLOW_FLASK_SERVER_SECRET_KEY"], "{}"),
}


@pytest.mark.parametrize("url", ["u:secret@host/db", "u:se/cr@et?@host/db", "host/db?user=u&password=secret"])
def test_no_login_is_shown(url):
    assert without_secrets(f"cannot use postgresql://{url} now") == "cannot use postgresql://host/db now"


@pytest.mark.parametrize("variable", VARIABLES)
def test_a_password_is_masked_however_it_is_quoted(monkeypatch, variable):
    for password in PASSWORDS:
        monkeypatch.setenv(variable, VARIABLES[variable].format(password))
        escaped = (json.dumps(password)[1:-1], repr(password)[1:-1], repr(password.encode())[2:-1])
        for shown in (password, quote(password, safe=""), quote_plus(password), quote(quote(password)), *escaped):
            assert without_secrets(f"refused <{shown}>, twice") == "refused <***>, twice"
        assert without_secrets(f"at https://me:{password}@host/x now") == "at https://host/x now"


def test_the_pieces_that_a_library_cuts_a_password_into_are_masked(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:First/half@Second%21@db/mlflow")
    assert without_secrets("port 'First', host \"second!@db\"") == "port '***', host \"***@db\""


def test_the_webhook_is_masked_after_it_has_left_the_environment(monkeypatch):
    monkeypatch.setattr(secrets, "_TAKEN", {})
    monkeypatch.setenv("KILN_WEBHOOK_URL", "https://chat.example/services/T0/B0/xyz")
    url = secrets.take_secret("KILN_WEBHOOK_URL")
    assert without_secrets(f"{url} failed with url: /services/T0/B0/xyz") == "*** failed with url: ***"


def test_other_text_stays(monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setenv("PGPASSWORD", "flow")
    assert (
        without_secrets("Version 1 is in MLflow, as models:/a@champion")
        == "Version 1 is in MLflow, as models:/a@champion"
    )
    assert without_secrets("{'Authorization': 'Basic bWU6b25l'}") == "{'Authorization': 'Basic ***'}"
    for text in ('{"a":"http://x/1","b":"me@x"}', "://" * 300_000):  # the second must not take quadratic time
        assert without_secrets(text) == text
    assert without_login("https://me:a b@flow:5000/x?token=1") == "https://flow:5000/x"


def test_a_servers_log_holds_no_password(monkeypatch, tmp_path):
    monkeypatch.setenv("PGPASSWORD", "open sesame")
    script = "import os, time; os.write(1, b'Error: bad open se'); time.sleep(0.2); os.write(1, b'same\\nend')"
    with Server("Any", Launch([sys.executable, "-c", script], {}, 0), tmp_path / "log") as server:
        until(lambda: server.log.read_text().endswith("end"), 30)
    assert (server.log.read_text(), server.output.cause()) == ("Error: bad ***\nend", "Error: bad ***")
