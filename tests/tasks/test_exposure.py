import pytest

from kiln.core.errors import InputError
from kiln.core.recipe import DEMO, changed
from kiln.tasks.runtime import permissions
from kiln.tasks.servers.exposure import check_exposure

LOGINS = {
    "PREFECT_SERVER_API_AUTH_STRING": "me:secret",
    "MLFLOW_AUTH_ADMIN_PASSWORD": "twelve letters",
    "MLFLOW_FLASK_SERVER_SECRET_KEY": "key",
}


@pytest.mark.parametrize("missing", LOGINS)
def test_beyond_loopback_both_servers_need_a_login(monkeypatch, missing):
    for name, value in LOGINS.items():
        monkeypatch.setenv(name, value)
    check_exposure("0.0.0.0", prefect=True, mlflow=True)
    monkeypatch.delenv(missing)
    check_exposure("127.0.0.1", prefect=True, mlflow=True)
    with pytest.raises(InputError, match=f"Set {missing}"):
        check_exposure("0.0.0.0", prefect=True, mlflow=True)


@pytest.mark.parametrize(
    "flag", ["--trust-remote-code", "--trust_remote", "--worker-cls=a.B", "--config x.yaml", "-O3"]
)
def test_from_a_deployment_only_harmless_flags_are_taken(monkeypatch, flag):
    recipe = changed(DEMO, {"serving.extra_flags": ["--enforce-eager", "--seed 3", flag]})
    permissions.check_permitted(recipe)
    monkeypatch.setattr(permissions, "is_from_a_deployment", lambda: True)
    permissions.check_permitted(changed(DEMO, {"serving.extra_flags": ["--enforce-eager", "--seed 3"]}))
    with pytest.raises(InputError, match="--allow-code"):
        permissions.check_permitted(recipe)
    monkeypatch.setenv("KILN_ALLOW_CODE", "1")
    permissions.check_permitted(recipe)
