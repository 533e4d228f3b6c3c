"""Lists from MLflow's registry, to their last page."""

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

MODELS_PAGE, VERSIONS_PAGE = 1000, 10_000
_OLDEST_FIRST = ["creation_timestamp ASC", "name ASC", "version_number ASC"]  # so that a new one shifts no page
_COPY_ID = re.compile(r"/(m-[0-9a-f]{32})\b")


def all_models(client: MlflowClient) -> list[Any]:
    return list(_pages(client.search_registered_models, max_results=MODELS_PAGE))


def all_versions(client: MlflowClient, name: str) -> list[Any]:
    """A model's versions, oldest first. A filter cannot escape a quote, so a wildcard stands for each odd character."""
    pattern = re.sub(r"[^\w.-]", "_", name)
    return [version for version in versions_of_all(client, f"name LIKE '{pattern}'") if version.name == name]


def versions_of_all(client: MlflowClient, where: str | None = None) -> list[Any]:
    search = client.search_model_versions
    return list(_pages(search, filter_string=where, max_results=VERSIONS_PAGE, order_by=_OLDEST_FIRST))


def all_copies(client: MlflowClient, experiment_id: str, where: str | None = None) -> list[Any]:
    """An experiment's logged models."""
    return list(_pages(client.search_logged_models, experiment_ids=[experiment_id], filter_string=where))


def all_runs(client: MlflowClient, experiments: list[str], where: str, most: int) -> list[Any]:
    """The latest first."""
    return list(islice(_pages(client.search_runs, experiment_ids=experiments, filter_string=where), most))


def copy_id(client: MlflowClient, version: Any) -> str | None:
    """The id of the logged model with a version's files. A version that was copied from another shares that one's."""
    location = version.source or "models:"
    if location.startswith("models:") and not _COPY_ID.search(location):
        location = client.get_model_version_download_uri(version.name, version.version)
    return found[1] if (found := _COPY_ID.search(location)) else None


def find_copy(client: MlflowClient, model_id: str | None) -> Any | None:
    try:
        return client.get_logged_model(model_id) if model_id else None
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
            raise
        return None


def _pages(search: Callable[..., Any], **arguments: Any) -> Iterator[Any]:
    yield from (page := search(**arguments))
    while page.token:
        yield from (page := search(**arguments, page_token=page.token))
