"""Kiln's own MLflow store, on SQLite under KILN_HOME, and the server that shows it."""

import sys

from kiln.serving.server import LOOPBACK, Launch, Server
from kiln.tasks.home import Home


def database_uri(home: Home) -> str:
    return f"sqlite:///{home.mlflow / 'mlflow.db'}"  # not quoted: SQLAlchemy 2.0 takes the path as it stands


def artifact_root(home: Home) -> str:
    return (home.mlflow / "artifacts").as_uri()


def start_mlflow(home: Home, port: int) -> Server:
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", database_uri(home)]
    command += ["--default-artifact-root", artifact_root(home), "--no-serve-artifacts"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_TRACKING_URI": None}
    return Server("MLflow", Launch(command, env, port), home.logs / "mlflow.log")
