import os
from unittest import mock

import pytest

from kiln.core import secrets
from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.serving.process.ports import LOOPBACK, claim_port
from kiln.tasks.servers.addresses import Addresses, find_addresses, users_prefect
from support.webhook import webhook


@pytest.fixture(autouse=True)
def no_server_is_set(tmp_path, monkeypatch):
    monkeypatch.setattr(secrets, "_TAKEN", {})
    others = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "MLFLOW_"))}
    with mock.patch.dict(os.environ, others, clear=True, PREFECT_HOME=str(tmp_path)):
        yield


@pytest.mark.parametrize(
    ("api", "site"),
    [
        ("https://api.prefect.cloud/api/accounts/a/workspaces/w", "https://app.prefect.cloud/account/a/workspace/w"),
        ("https://me:p@ss@prefect.example/api/", "https://prefect.example"),
        (None, "http://127.0.0.1:4200"),
    ],
)
def test_a_link_leads_to_prefects_pages(api, site):
    assert Addresses(api).prefect_page("1") == f"{site}/runs/flow-run/1"


def test_a_link_leads_where_a_browser_finds_mlflow():
    os.environ["KILN_MLFLOW_UI_URL"] = "http://localhost:5000/"
    assert (
        Addresses(mlflow="http://mlflow:5000").mlflow_page("1", "a").startswith("http://localhost:5000/#/experiments/1")
    )


def write_profile(folder, url, login=""):
    (folder / "profiles.toml").write_text(f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "{url}"\n{login}')


def test_a_profile_counts_if_it_is_logged_in_or_named(tmp_path):
    assert users_prefect() is None
    with webhook() as (url, _):  # any answer will do
        write_profile(tmp_path, url)
        assert users_prefect() is None
        with mock.patch.dict(os.environ, PREFECT_PROFILE="team"):
            assert users_prefect() == url
        write_profile(tmp_path, url, 'PREFECT_API_KEY = "pnu_abcdefgh"')
        assert find_addresses(Home(tmp_path)).prefect_api == users_prefect() == os.environ["PREFECT_API_URL"] == url
    assert secrets.without_secrets("Bad key pnu_abcdefgh") == "Bad key ***"


def test_a_dead_profile_is_refused_with_a_way_out(tmp_path):
    write_profile(tmp_path, f"http://{LOOPBACK}:{claim_port()}/api", 'PREFECT_API_KEY = "pnu_abcdefgh"')
    with pytest.raises(InputError, match="set PREFECT_PROFILE=ephemeral"):
        users_prefect()
    os.environ["PREFECT_PROFILE"] = "ephemeral"
    assert users_prefect() is None
