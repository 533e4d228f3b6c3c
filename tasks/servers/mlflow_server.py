"""Kiln's own MLflow store, on SQLite under KILN_HOME, and the server that shows it."""

import configparser
import os
import sys
from pathlib import Path

from kiln.core.disk.home import Home
from kiln.serving.process.ports import LOOPBACK
from kiln.serving.process.server import Launch, Server
from kiln.tasks.servers.exposure import ANY_ADDRESS, has_mlflow_login, public_name
from kiln.tasks.servers.prefect_app import LOOPBACK_NAMES

SERVED = "mlflow-artifacts:/"  # a location whose files travel through the server
SQLITE = "sqlite:///"


def database_uri(home: Home) -> str:
    return f"{SQLITE}{home.mlflow / 'mlflow.db'}"  # not quoted: SQLAlchemy 2.0 takes the path as it stands


def artifact_root(home: Home) -> str:
    return (home.mlflow / "artifacts").as_uri()


def as_seen_from(tracking_uri: str, location: str) -> str:
    """Translate an artifact location for a client that opens the server's database directly."""
    if tracking_uri.startswith(SQLITE) and location.startswith(SERVED):
        root = Path(tracking_uri.removeprefix(SQLITE)).absolute().with_name("artifacts")
        return (root / location.removeprefix(SERVED)).as_uri()
    return location


def start_mlflow(home: Home, port: int, host: str = LOOPBACK) -> Server:
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", host, "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", database_uri(home)]
    # Clients on other hosts would take a folder's path for one on their own disks.
    command += ["--serve-artifacts", "--artifacts-destination", artifact_root(home)]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_TRACKING_URI": None}
    if has_mlflow_login():
        command += ["--app-name", "basic-auth"]
        env["MLFLOW_AUTH_CONFIG_PATH"] = os.environ.get("MLFLOW_AUTH_CONFIG_PATH") or str(_auth_config(home))
    if host not in LOOPBACK_NAMES:
        names = [f"{name}:{port}" for name in (public_name(host), LOOPBACK, "localhost")]
        defaults = {"ALLOWED_HOSTS": names, "CORS_ALLOWED_ORIGINS": [f"http://{name}" for name in names]}
        env |= {f"MLFLOW_SERVER_{k}": os.environ.get(f"MLFLOW_SERVER_{k}") or ",".join(v) for k, v in defaults.items()}
    launch = Launch(command, env, port, host=LOOPBACK if host == ANY_ADDRESS else host)
    return Server("MLflow", launch, home.logs / "mlflow.log")


def _auth_config(home: Home) -> Path:
    """Write the login's config. MLflow's own would keep the users in the working folder."""
    config = configparser.ConfigParser()
    users = f"sqlite:///{home.mlflow / 'users.db'}".replace("%", "%%")
    config["mlflow"] = {"default_permission": "READ", "database_uri": users, "admin_username": "admin"}
    config["mlflow"]["auth_cache_ttl_seconds"] = "60"  # or each request of a copy waits for a password's slow hash
    with (path := home.mlflow / "auth.ini").open("w") as file:
        config.write(file)
    return path
