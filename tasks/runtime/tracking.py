"""One MLflow run. Everything goes through a client, because MLflow's active run is global to a thread."""

import json
import logging
import os
import re
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Literal
from urllib.parse import unquote

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import _artifact_repository_registry
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository
from mlflow.store.db.utils import create_sqlalchemy_engine

from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.core.secrets import without_login, without_secrets
from kiln.tasks.runtime.recorder import Recorder
from kiln.tasks.runtime.shared_disk import check_writes_are_shared
from kiln.tasks.servers.addresses import MLFLOW_VARIABLE, check_reachable
from kiln.tasks.servers.mlflow_server import artifact_root, as_seen_from, database_uri

DEFAULT_EXPERIMENT = "kiln"
SERVERS, DATABASE_SERVERS = ("http://", "https://"), ("postgresql", "mysql", "mssql")
DATABASES = ("sqlite", *DATABASE_SERVERS)
REGISTRY_VARIABLE = "MLFLOW_REGISTRY_URI"
LOGIN_VARIABLES = ("MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD")
_SERVER = re.compile(r"(?P<scheme>https?://)(?:(?P<login>.*)@)?(?P<rest>.*)")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')

DESCRIPTION = "mlflow.note.content"


@cache
def mlflow_client(home: Home) -> MlflowClient:
    """Connect to MLflow. The store under KILN_HOME is opened directly, whether or not `kiln up` is showing it."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    os.environ.setdefault("PGCONNECT_TIMEOUT", "10")
    _move_login_out_of_addresses()
    _artifact_repository_registry.register("mlflow-artifacts", _served_files)
    uri = os.environ.get(MLFLOW_VARIABLE) or database_uri(home)
    if uri.startswith(SERVERS):
        check_reachable(uri, MLFLOW_VARIABLE)
    try:
        if uri.startswith(DATABASE_SERVERS):  # MLflow would retry a dead one for minutes
            create_sqlalchemy_engine(uri).connect().close()
        with FileLock(home.mlflow / ".migration.lock"):  # the first use creates the tables
            _set_global_address(uri)
            client = MlflowClient(uri, os.environ.get(REGISTRY_VARIABLE) or uri)
            client.search_registered_models(max_results=1)
    except Exception as error:  # MLflow passes on whatever its database driver raises
        detail = without_secrets(str(error)).strip().partition("\n")[0][:300]
        raise InputError(
            f"MLflow cannot use {without_login(uri)}: {detail} Check the store, {MLFLOW_VARIABLE} and the login."
        ) from None
    return client


def _served_files(artifact_uri: str, tracking_uri: str | None = None, registry_uri: str | None = None) -> Any:
    """Open served artifacts directly if they are on this host. MLflow's own always needs the server."""
    location = as_seen_from(tracking_uri or mlflow.get_tracking_uri(), artifact_uri)
    repository = MlflowArtifactsRepository if location == artifact_uri else LocalArtifactRepository
    return repository(location, tracking_uri, registry_uri)


def _move_login_out_of_addresses() -> None:
    """Move a login into its variables. MLflow repeats an address in its errors, but never those."""
    found = {name: _SERVER.fullmatch(os.environ.get(name, "")) for name in (MLFLOW_VARIABLE, REGISTRY_VARIABLE)}
    servers = {name: match for name, match in found.items() if match}
    if len({match["login"] for match in servers.values()}) > 1:
        raise InputError(
            f"{MLFLOW_VARIABLE} and {REGISTRY_VARIABLE} hold different logins, and Kiln gives one to both. "
            f"Take them out of the addresses, and set {' and '.join(LOGIN_VARIABLES)}."
        )
    for name, match in servers.items():
        if match["login"] is not None:
            os.environ.update(zip(LOGIN_VARIABLES, map(unquote, match["login"].partition(":")[::2]), strict=True))
            os.environ[name] = match["scheme"] + match["rest"]


def _set_global_address(uri: str) -> None:
    """Set MLflow's global address, through which a registry on a database looks models up."""
    named_by_user = MLFLOW_VARIABLE in os.environ
    mlflow.set_tracking_uri(uri)
    if not named_by_user:  # MLflow exports it, and Kiln would then take its own store for the user's server
        os.environ.pop(MLFLOW_VARIABLE, None)


class Tracker(Recorder):
    is_recording = True

    def __init__(self, home: Home, name: str, tags: Mapping[str, str]) -> None:
        self.home, self.client = home, mlflow_client(home)
        self.experiment_id: str = _experiment_id(self.client, home)
        check_writes_are_shared(self.client, self.experiment_id)
        tags = {key: _text(value) for key, value in tags.items()}
        self.run_id: str = self.client.create_run(self.experiment_id, tags=tags, run_name=_text(name)).info.run_id

    def params(self, values: Mapping[str, Any]) -> None:
        self.client.log_batch(self.run_id, params=[Param(key, _text(value)) for key, value in values.items()])

    def tags(self, values: Mapping[str, Any]) -> None:
        self.client.log_batch(self.run_id, tags=[RunTag(key, _text(value)) for key, value in values.items()])

    def describe(self, markdown: str) -> None:
        self.tags({DESCRIPTION: f"{self.client.get_run(self.run_id).data.tags.get(DESCRIPTION, '')}\n\n{markdown}"})

    def series(self, values: Mapping[str, Mapping[int, float]]) -> None:
        now = int(time.time() * 1000)
        points = [Metric(key, value, now, step) for key, by_step in values.items() for step, value in by_step.items()]
        self.client.log_batch(self.run_id, metrics=points)

    def dataset(self, purpose: str, source: str, digest: str, profile: Mapping[str, int]) -> None:
        source = without_secrets(source)
        name = PurePath(source).name[:200] or source
        dataset = Dataset(name, digest[:32], "local", json.dumps({"uri": source}), profile=json.dumps(profile))
        self.client.log_inputs(self.run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", purpose)])])

    def artifact(self, path: Path, folder: str | None = None) -> None:
        (self.client.log_artifacts if path.is_dir() else self.client.log_artifact)(self.run_id, str(path), folder)

    def text(self, name: str, text: str) -> None:
        self.client.log_text(self.run_id, text, name)

    def json(self, name: str, document: Mapping[str, Any]) -> None:
        self.client.log_dict(self.run_id, document, name)

    def table(self, name: str, columns: Mapping[str, list[Any]]) -> None:
        self.client.log_table(self.run_id, columns, name)

    def earlier_artifact(self, tag: str, value: str, name: str, into: Path) -> Path | None:
        for run in self.client.search_runs([self.experiment_id], f"tags.`{tag}` = '{value}'", max_results=1):
            if any(file.path == name for file in self.client.list_artifacts(run.info.run_id, str(Path(name).parent))):
                return Path(self.client.download_artifacts(run.info.run_id, name, str(into)))
        return None

    def finish(self, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        self.client.set_terminated(self.run_id, status)


def run_link(run: Any, artifact: str | None = None) -> str:
    """For a text within MLflow's own pages, wherever they are served."""
    page = f"#/experiments/{run.info.experiment_id}/runs/{run.info.run_id}"
    return f"{page}/artifacts/{artifact}" if artifact else page


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT


def _experiment_id(client: MlflowClient, home: Home) -> str:
    name = experiment_name()
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        # Without a server, MLflow would put artifacts under the working folder.
        location = artifact_root(home) if client.tracking_uri.startswith(DATABASES) else None
        try:
            # The kind makes MLflow's UI open on runs and models, not on traces.
            return str(client.create_experiment(name, location, {"mlflow.experimentKind": "custom_model_development"}))
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
            experiment = client.get_experiment_by_name(name)
    if experiment.lifecycle_stage != "active":
        raise InputError(f"The MLflow experiment '{name}' is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME.")
    return str(experiment.experiment_id)


def _text(value: Any) -> str:
    """A value as text, without secrets: a recipe may hold a URL with a login, at any depth."""
    if isinstance(value, str):
        return without_secrets(value)
    return _JSON_STRING.sub(lambda text: json.dumps(without_secrets(json.loads(text[0]))), json.dumps(value))
