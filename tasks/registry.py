"""MLflow's model registry: store a bundle's files, and find them again."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from kiln.core.checkpoint.manifest import MANIFEST, Manifest, damaged_files, read_manifest
from kiln.core.errors import InputError
from kiln.core.files import atomic_folder
from kiln.tasks.cache import Entry
from kiln.tasks.home import Home
from kiln.tasks.tracking import Tracker, mlflow_client

CHAMPION = "champion"
CANDIDATE = "candidate"  # a bundle on its way to the hosts that will judge it
REPLACED_TAG = "kiln.replaced"
# Of a version that a recalibration released: the recipe's own data source, and a hash of its deciding keys.
BASE_DATA_TAG, RECIPE_TAG = "kiln.base_data", "kiln.recipe_key"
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


def champion_number(client: MlflowClient, name: str) -> int | None:
    champion = find_version(client, name)
    return int(champion.version) if champion else None


def copy_to_registry(tracker: Tracker, name: str, bundle: Path, tags: dict[str, str]) -> str:
    """The copy outlives the bundle's folder. Returns its logged model's id."""
    client = tracker.client
    logged = client.create_logged_model(tracker.experiment_id, name, source_run_id=tracker.run_id, tags=tags)
    try:
        client.log_model_artifacts(logged.model_id, str(bundle))
    except BaseException:
        client.finalize_logged_model(logged.model_id, "FAILED")
        raise
    client.finalize_logged_model(logged.model_id, "READY")
    return str(logged.model_id)


def discard_copy(client: MlflowClient, model_id: str) -> None:
    """MLflow would leave the files."""
    get_artifact_repository(client.get_logged_model(model_id).artifact_location, client.tracking_uri).delete_artifacts()
    client.delete_logged_model(model_id)


def all_versions(client: MlflowClient, name: str) -> list[Any]:
    """`name` must be one that the registry holds: it goes into a filter."""
    quoted = f'"{name}"' if "'" in name else f"'{name}'"
    return list(client.search_model_versions(f"name = {quoted}", max_results=10_000))


def is_stored_whole(home: Home, version: Any) -> bool:
    client = mlflow_client(home)
    location = client.get_model_version_download_uri(version.name, version.version)
    if folder := _local_folder(location):
        return is_whole(folder)
    store, manifest = get_artifact_repository(location, client.tracking_uri), _manifest_at(client, location)
    if not manifest:
        return False
    folders = {str(Path(name).parent) for name in manifest.files}
    listed = {file.path for folder in folders for file in store.list_artifacts(None if folder == "." else folder)}
    return manifest.files.keys() <= listed


def stored_manifest(home: Home, version: Any) -> Manifest | None:
    """Without fetching the weights. The run that made the version has it too."""
    client = mlflow_client(home)
    location = client.get_model_version_download_uri(version.name, version.version)
    return _manifest_at(client, location) or _manifest_at(client, f"runs:/{version.run_id}")


def _manifest_at(client: MlflowClient, location: str) -> Manifest | None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            download_artifacts(f"{location}/{MANIFEST}", dst_path=scratch, tracking_uri=client.tracking_uri)
            manifest = read_manifest(Path(scratch))
        except (MlflowException, OSError, InputError):
            return None
    return manifest if manifest.checksum == manifest.own_checksum() else None


def fetch_whole(home: Home, version: Any) -> Path | None:
    """None if the files are damaged."""
    return folder if is_whole(folder := fetch_version(home, version)) else None


def no_such(client: MlflowClient, what: str) -> InputError:
    known = ", ".join(model.name for model in client.search_registered_models(max_results=10))
    cure = f"It holds: {known}." if known else "It is empty: a `kiln run` that passes the gate adds a model."
    return InputError(f"The model registry has no {what}. {cure}")


def fetch_bundle(home: Home, uri: str) -> tuple[str, Path]:
    """The name and local folder behind `models:/NAME@ALIAS` or `models:/NAME/VERSION`."""
    version = resolve_version(mlflow_client(home), uri)
    return version.name, fetch_version(home, version)


def resolve_version(client: MlflowClient, uri: str) -> Any:
    if not (match := _URI.fullmatch(uri)):
        raise InputError(f"{uri} is not a registry address. Write models:/NAME@{CHAMPION} or models:/NAME/VERSION.")
    name, alias, number = match["name"], match["alias"], match["version"]
    try:
        return client.get_model_version_by_alias(name, alias) if alias else client.get_model_version(name, number)
    except MlflowException as error:
        if error.error_code not in _NOT_FOUND:
            raise
        raise _not_in_model(client, name, uri) or no_such(client, uri) from None


def _not_in_model(client: MlflowClient, name: str, uri: str) -> InputError | None:
    """None if the model itself is unknown."""
    try:
        aliases = client.get_registered_model(name).aliases
    except MlflowException:
        return None
    newest = sorted(int(version.version) for version in all_versions(client, name))[-10:]
    known = ", ".join([*(f"{name}/{number}" for number in newest), *(f"{name}@{alias}" for alias in aliases)])
    return InputError(f"The model registry has no {uri}. It holds: {known}.") if known else None


def fetch_version(home: Home, version: Any) -> Path:
    client = mlflow_client(home)
    location = client.get_model_version_download_uri(version.name, version.version)
    if folder := _local_folder(location):
        return folder
    entry = Entry(download_folder(home, version))
    with entry.locked():
        if not is_whole(entry.folder):
            with atomic_folder(entry.folder) as scratch:
                # Without the slash, MLflow would put the files into a folder named like the last part.
                download_artifacts(f"{location.rstrip('/')}/", dst_path=str(scratch), tracking_uri=client.tracking_uri)
        entry.folder.touch()  # pruning goes by the last use
    return entry.folder


def download_folder(home: Home, version: Any) -> Path:
    return home.cache / "registry" / re.sub(r"\W+", "-", f"{version.run_id}-{version.version}")


def _local_folder(location: str) -> Path | None:
    parts = urlparse(location)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return None if parts.scheme else Path(location)


def is_whole(folder: Path) -> bool:
    try:
        return not damaged_files(folder, read_manifest(folder))
    except InputError:
        return False
