"""The line of champions: add a version, and move an alias to it."""

from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.tasks.registry import (
    BASE_DATA_TAG,
    CHAMPION,
    RECIPE_TAG,
    REPLACED_TAG,
    Release,
    all_versions,
    champion_number,
    copy_to_registry,
    discard_copy,
    find_version,
)
from kiln.tasks.registry_lock import registry_lock
from kiln.tasks.tracking import Tracker


def promote(tracker: Tracker, name: str, bundle: Path, tags: dict[str, str]) -> Release:
    """Make a bundle the champion, whichever is now. `promote_over` is for a bundle that was judged against one."""
    with_copy = copy_to_registry(tracker, name, bundle, tags)
    with registry_lock(tracker.client, name):
        return _crown(tracker, name, with_copy, tags)


def promote_over(tracker: Tracker, name: str, bundle: Path, tags: dict[str, str], rival: int | None) -> Release | None:
    """Only while version `rival` is the champion. None if another run was quicker."""
    client = tracker.client
    if champion_number(client, name) != rival:
        return None
    with_copy = copy_to_registry(tracker, name, bundle, tags)
    with registry_lock(client, name):
        if champion_number(client, name) == rival:
            return _crown(tracker, name, with_copy, tags)
    discard_copy(client, with_copy)
    return None


def add_version(tracker: Tracker, name: str, model_id: str, tags: dict[str, str], alias: str) -> Release:
    """The alias moves last, so it never names what is not whole."""
    client = tracker.client
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    version = client.create_model_version(name, f"models:/{model_id}", tracker.run_id, tags, model_id=model_id).version
    client.set_registered_model_alias(name, alias, version)
    return Release(name, int(version))


def _crown(tracker: Tracker, name: str, model_id: str, tags: dict[str, str]) -> Release:
    """The same bundle under a new engine takes its own place in the line, so a rollback reaches other weights."""
    champion = find_version(tracker.client, name)
    if champion and champion.tags.get("kiln.build_key", "none") == tags.get("kiln.build_key"):
        tags = {key: champion.tags[key] for key in (RECIPE_TAG, BASE_DATA_TAG) if key in champion.tags} | tags
        champion = predecessor(tracker.client, champion)
    replaced = str(champion.version) if champion else "none"
    return add_version(tracker, name, model_id, tags | {REPLACED_TAG: replaced}, CHAMPION)


def predecessor(client: MlflowClient, version: Any) -> Any | None:
    """The version that was the champion when this one took over, if it is still there."""
    versions = {int(other.version): other for other in all_versions(client, version.name)}
    if replaced := version.tags.get(REPLACED_TAG):
        return versions.get(int(replaced)) if replaced.isdecimal() else None
    # Releases without the tag followed one another in order. A bundle in transit has not passed on any backend.
    earlier = [
        number for number, other in versions.items() if number < int(version.version) and "kiln.backend" in other.tags
    ]
    return versions[max(earlier)] if earlier else None
