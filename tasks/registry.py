"""MLflow's model registry: promote a bundle, and find one again."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException

from kiln.core.checkpoint.manifest import damaged_files, is_bundle, read_manifest
from kiln.core.errors import InputError
from kiln.core.files import atomic_folder
from kiln.tasks.home import Home
from kiln.tasks.tracking import Tracker, mlflow_client

CHAMPION = "champion"
_URI = re.compile(r"models:/(?P<name>[^/@]+)(?:@(?P<alias>[\w-]+)|/(?P<version>\d+))")
# A missing alias is reported as an invalid parameter.
_NOT_FOUND = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")


@dataclass(frozen=True)
class Release:
    name: str
    version: int

    @property
    def uri(self) -> str:
        return f"models:/{self.name}@{CHAMPION}"


def find_version(client: MlflowClient, name: str, alias: str = CHAMPION) -> Any | None:
    try:
        return client.get_model_version_by_alias(name, alias)
    except MlflowException as error:
        if error.error_code in _NOT_FOUND:
            return None
        raise


def promote(tracker: Tracker, name: str, bundle: Path, tags: dict[str, str]) -> Release:
    """The registry gets a copy, which outlives the bundle's folder. The alias moves last."""
    client = tracker.client
    logged = client.create_logged_model(tracker.experiment_id, name, source_run_id=tracker.run_id, tags=tags)
    try:
        client.log_model_artifacts(logged.model_id, str(bundle))
    except BaseException:
        client.finalize_logged_model(logged.model_id, "FAILED")
        raise
    client.finalize_logged_model(logged.model_id, "READY")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"models:/{logged.model_id}"
    version = client.create_model_version(name, source, tracker.run_id, tags, model_id=logged.model_id).version
    client.set_registered_model_alias(name, CHAMPION, version)
    return Release(name, int(version))


def is_whole_here(client: MlflowClient, version: Any) -> bool:
    """False if the registry's copy is on this machine and is damaged. A remote copy is checked when it is fetched."""
    folder = _local_folder(client.get_model_version_download_uri(version.name, version.version))
    return folder is None or _is_whole(folder)


def fetch_bundle(home: Home, uri: str) -> tuple[str, Path]:
    """The name and local folder behind `models:/NAME@ALIAS` or `models:/NAME/VERSION`."""
    if not (match := _URI.fullmatch(uri)):
        raise InputError(f"{uri} is not a registry address. Write models:/NAME@{CHAMPION} or models:/NAME/VERSION.")
    client, name = mlflow_client(home), match["name"]
    try:
        alias, number = match["alias"], match["version"]
        version = client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, number)
    except MlflowException as error:
        if error.error_code not in _NOT_FOUND:
            raise
        known = ", ".join(model.name for model in client.search_registered_models(max_results=10))
        cure = f"It holds: {known}." if known else "It is empty: a `kiln run` that passes the gate adds a model."
        raise InputError(f"The model registry has no {uri}. {cure}") from None

    location = client.get_model_version_download_uri(name, version.version)
    if folder := _local_folder(location):
        return name, folder
    folder = home.cache / "registry" / re.sub(r"\W+", "-", f"{version.run_id}-{version.version}")
    if not _is_whole(folder):
        with atomic_folder(folder) as scratch:
            download_artifacts(location, dst_path=str(scratch), tracking_uri=client.tracking_uri)
    return name, folder


def _local_folder(location: str) -> Path | None:
    parts = urlparse(location)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return None if parts.scheme else Path(location)


def _is_whole(folder: Path) -> bool:
    return is_bundle(folder) and not damaged_files(folder, read_manifest(folder))
