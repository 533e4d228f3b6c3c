"""Copies in the registry that no version has and no run is working on. MLflow would keep their files for ever."""

import logging
import time
from collections.abc import Collection
from typing import Any

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.core.disk.home import Home
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.search import copy_id, versions_of_all
from kiln.tasks.runtime.artifact_store import ArtifactStore
from kiln.tasks.runtime.shared_disk import is_on_another_host

log = logging.getLogger(__name__)

# A run claims a copy until it has made its version, and renews the claim after each file.
CLAIM_TAG = "kiln.claimed_by."
CLAIM_S = 86_400  # a run that was killed on another host may never be marked so


def claim(run_id: str) -> dict[str, str]:
    return {f"{CLAIM_TAG}{run_id}": str(int(time.time()))}


def claims(copy: Any) -> dict[str, float]:
    """Run -> when it was last heard from."""
    tagged = {key.removeprefix(CLAIM_TAG): float(at) for key, at in copy.tags.items() if key.startswith(CLAIM_TAG)}
    return tagged or {copy.source_run_id: copy.creation_timestamp / 1000}


def is_left_over(home: Home, client: MlflowClient, copy: Any, done: Collection[str] = ()) -> bool:
    """Whether it is Kiln's, and no run may yet make a version of it. The runs in `done` have made theirs."""
    if not any(key.startswith((CLAIM_TAG, version_tags.BUILD)) for key in copy.tags):
        return False
    recent = (run for run, at in claims(copy).items() if run and run not in done and time.time() - at < CLAIM_S)
    return copy.status == "FAILED" or not any(_may_be_running(home, client, run) for run in recent)


def _may_be_running(home: Home, client: MlflowClient, run_id: str) -> bool:
    if (marker := home.running / run_id).exists():
        try:
            with FileLock(marker.with_suffix(".lock"), timeout=0):
                return False
        except Timeout:
            return True
    try:
        return bool(client.get_run(run_id).info.status == "RUNNING")
    except MlflowException as error:
        return bool(error.error_code != "RESOURCE_DOES_NOT_EXIST")


def copies_in_use(client: MlflowClient) -> set[str | None]:
    """The ids of the copies that any version of any model has."""
    return {copy_id(client, version) for version in versions_of_all(client)}


def discard_leftovers(client: MlflowClient, copies: list[Any]) -> list[Any]:
    """Delete copies, and return those that went. Any that is in use stays, or that this host or login cannot reach."""
    used, gone = copies_in_use(client) if copies else set(), []
    for copy in copies:
        if copy.model_id not in used and not is_on_another_host(client, copy.experiment_id):
            try:
                delete_copy(client, copy)
                gone.append(copy)
            except (MlflowException, OSError) as error:
                log.warning("MLflow's unused copy %s cannot be deleted: %s.", copy.model_id, type(error).__name__)
    return gone


def delete_copy(client: MlflowClient, copy: Any) -> None:
    """Delete the files, then the record: they may have filled the database's disk, and only it leads to them."""
    ArtifactStore(client, copy.artifact_location).clear()
    client.delete_logged_model(copy.model_id)
