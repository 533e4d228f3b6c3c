"""MLflow's model registry: find a version by its alias or address."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.tasks.registry.search import all_versions
from kiln.tasks.registry.stored_bundle import fetch_version
from kiln.tasks.runtime.tracking import mlflow_client

CHAMPION = "champion"
CANDIDATE = "candidate"  # a bundle on its way to the hosts that will judge it
CHALLENGER = "challenger"  # faithful to its own source, and waiting for a person's approval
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


def no_such(client: MlflowClient, what: str) -> InputError:
    known = ", ".join(model.name for model in client.search_registered_models(max_results=10))
    advice = f"It holds: {known}." if known else "It is empty: a `kiln run` that passes the gate adds a model."
    return InputError(f"The model registry has no {what}. {advice}")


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
    """The error for a missing version of a model. None if the model itself is unknown."""
    try:
        aliases = client.get_registered_model(name).aliases
    except MlflowException:
        return None
    newest = sorted(int(version.version) for version in all_versions(client, name))[-10:]
    known = ", ".join([*(f"{name}/{number}" for number in newest), *(f"{name}@{alias}" for alias in aliases)])
    return InputError(f"The model registry has no {uri}. It holds: {known}.") if known else None
