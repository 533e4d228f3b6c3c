"""One MLflow run. Everything goes through a client, because MLflow's active run is global to a thread."""

import json
import logging
import os
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Literal

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from kiln.core.errors import InputError
from kiln.tasks.addresses import MLFLOW_VARIABLE, check_reachable, without_secrets
from kiln.tasks.home import Home
from kiln.tasks.mlflow_server import artifact_root, database_uri

DEFAULT_EXPERIMENT = "kiln"
DATABASES = ("sqlite", "postgresql", "mysql", "mssql")


@cache
def mlflow_client(home: Home) -> MlflowClient:
    """The store under KILN_HOME is opened directly, whether or not `kiln up` is showing it."""
    logging.getLogger("mlflow").setLevel(logging.WARNING)
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    uri = os.environ.get(MLFLOW_VARIABLE) or database_uri(home)
    if uri.startswith(("http://", "https://")):
        check_reachable(uri, MLFLOW_VARIABLE)
    try:
        with FileLock(home.mlflow / ".migration.lock"):  # the first use creates the tables
            _set_global_address(uri)
            client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
            client.search_registered_models(max_results=1)
    except Exception as error:  # MLflow passes on whatever its database driver raises
        detail = without_secrets(str(error)).strip().partition("\n")[0][:300]
        raise InputError(
            f"MLflow cannot use {without_secrets(uri)}: {detail} Check the store, {MLFLOW_VARIABLE} and the login."
        ) from None
    return client


def _set_global_address(uri: str) -> None:
    """A registry on a database looks models up through MLflow's global address, not through the client's."""
    named_by_user = MLFLOW_VARIABLE in os.environ
    mlflow.set_tracking_uri(uri)
    if not named_by_user:  # MLflow exports it, and Kiln would then take its own store for the user's server
        os.environ.pop(MLFLOW_VARIABLE, None)


class Tracker:
    def __init__(self, home: Home, name: str, tags: Mapping[str, str]) -> None:
        self.client = mlflow_client(home)
        self.experiment_id = _experiment_id(self.client, home)
        self.run_id: str = self.client.create_run(self.experiment_id, tags=dict(tags), run_name=name).info.run_id

    def params(self, values: Mapping[str, Any]) -> None:
        self.client.log_batch(self.run_id, params=[Param(key, _text(value)) for key, value in values.items()])

    def tags(self, values: Mapping[str, Any]) -> None:
        self.client.log_batch(self.run_id, tags=[RunTag(key, _text(value)) for key, value in values.items()])

    def metrics(self, values: Mapping[str, float]) -> None:
        self.series({key: {0: value} for key, value in values.items()})

    def series(self, values: Mapping[str, Mapping[int, float]]) -> None:
        """Key -> step -> value."""
        now = int(time.time() * 1000)
        points = [Metric(key, value, now, step) for key, by_step in values.items() for step, value in by_step.items()]
        self.client.log_batch(self.run_id, metrics=points)

    def dataset(self, purpose: str, source: str, digest: str, profile: Mapping[str, int]) -> None:
        """An input of the run: where it came from and how much of it was used, but none of its text."""
        name = PurePath(source).name[:200] or source
        dataset = Dataset(name, digest[:32], "local", json.dumps({"uri": source}), profile=json.dumps(profile))
        self.client.log_inputs(self.run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", purpose)])])

    def artifact(self, path: Path, folder: str | None = None) -> None:
        """A file goes into `folder`; a folder's contents do."""
        (self.client.log_artifacts if path.is_dir() else self.client.log_artifact)(self.run_id, str(path), folder)

    def finish(self, status: Literal["FINISHED", "FAILED"]) -> None:
        self.client.set_terminated(self.run_id, status)


def _experiment_id(client: MlflowClient, home: Home) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_EXPERIMENT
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
    return value if isinstance(value, str) else json.dumps(value)
