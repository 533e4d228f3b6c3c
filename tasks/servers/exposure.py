"""Require logins beyond loopback: whoever reaches Prefect can start runs, and whoever reaches MLflow can promote."""

import os
import socket
from importlib.util import find_spec

from kiln.core.errors import InputError
from kiln.tasks.servers.prefect_app import AUTH_VARIABLE, LOOPBACK_NAMES

MLFLOW_LOGIN = ("MLFLOW_AUTH_ADMIN_PASSWORD", "MLFLOW_FLASK_SERVER_SECRET_KEY")
ANY_ADDRESS = "0.0.0.0"


def has_mlflow_login() -> bool:
    return all(os.environ.get(name) for name in MLFLOW_LOGIN)


def check_exposure(host: str, *, prefect: bool, mlflow: bool) -> None:
    """Refuse to start Kiln's own servers beyond loopback without a login."""
    if mlflow and has_mlflow_login() and find_spec("flask_wtf") is None:
        raise InputError(
            'MLflow\'s login needs Flask-WTF. Install Kiln with its extra: pip install "gaudi-kiln[stores]".'
        )
    if host in LOOPBACK_NAMES:
        return
    user, _, password = os.environ.get(AUTH_VARIABLE, "").partition(":")
    missing = [f"{AUTH_VARIABLE} (as USER:PASSWORD)"] if prefect and not (user and password) else []
    missing += [name for name in MLFLOW_LOGIN if mlflow and not os.environ.get(name)]
    if missing:
        raise InputError(
            f"On {host} anyone who can reach this machine could start runs and move champions. "
            f"Set {', '.join(missing)}; or stay on loopback, and use an SSH tunnel."
        )


def public_name(host: str) -> str:
    """What others type to reach a server on `host`."""
    return socket.gethostname() if host == ANY_ADDRESS else host
