"""The line of champions: add a version, and move an alias to it."""

from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.core.disk.home import open_home
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.copies import copy_to_registry, discard_copy
from kiln.tasks.registry.lock import RegistryLock, registry_lock
from kiln.tasks.registry.search import all_versions
from kiln.tasks.registry.stored_bundle import stored_manifest
from kiln.tasks.registry.version_tags import set_tags
from kiln.tasks.registry.versions import (
    BASE_DATA_TAG,
    CHAMPION,
    RECIPE_TAG,
    REPLACED_TAG,
    Release,
    champion_number,
    find_version,
)
from kiln.tasks.runtime.tracking import Tracker

CHALLENGER = "challenger"  # faithful to its own source, and waiting for a person's approval


def promote_over(tracker: Tracker, name: str, bundle: Path, tags: dict[str, str], rival: int | None) -> Release | None:
    """Only while version `rival` is the champion. None if another run was quicker."""
    client = tracker.client
    if champion_number(client, name) != rival:
        return None
    with_copy = copy_to_registry(tracker, name, bundle, tags)
    with registry_lock(client, name) as lock:
        if champion_number(client, name) == rival:
            version = add_version(tracker, name, with_copy, tags)
            crown(client, version, lock)
            return Release(name, int(version.version))
    discard_copy(client, with_copy)
    return None


def add_version(tracker: Tracker, name: str, model_id: str, tags: dict[str, str]) -> Any:
    """Without an alias. That moves last, so it never names what is not whole."""
    client = tracker.client
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    return client.create_model_version(name, f"models:/{model_id}", tracker.run_id, tags, model_id=model_id)


def crown(client: MlflowClient, version: Any, lock: RegistryLock) -> None:
    """The same bundle under a new engine takes its own place in the line, so a rollback reaches other weights."""
    name, tags = version.name, {}
    champion = find_version(client, name)
    if champion and is_same_bundle(version, champion):
        tags = {key: champion.tags[key] for key in {RECIPE_TAG, BASE_DATA_TAG} & champion.tags.keys() - {*version.tags}}
        champion = predecessor(client, champion)
    set_tags(client, version, tags | {REPLACED_TAG: str(champion.version) if champion else "none"})
    lock.confirm()
    client.set_registered_model_alias(name, CHAMPION, version.version)
    # A challenger with other weights still waits. One with these has been overtaken.
    waiting = find_version(client, name, CHALLENGER)
    if waiting and waiting.tags.get(version_tags.SOURCE) == version.tags.get(version_tags.SOURCE):
        client.delete_registered_model_alias(name, CHALLENGER)


def is_same_bundle(version: Any, other: Any) -> bool:
    """The build key changes with Kiln's own code, even where the files do not."""
    if version.tags.get("kiln.build_key", "none") == other.tags.get("kiln.build_key"):
        return True
    manifest = stored_manifest(open_home(), other) if version_tags.FINGERPRINT in version.tags else None
    return manifest is not None and manifest.model_fingerprint == version.tags[version_tags.FINGERPRINT]


def has_reigned(version: Any) -> bool:
    """A bundle in transit has not passed on any backend, and a challenger has yet to be approved."""
    return REPLACED_TAG in version.tags or (
        version_tags.BACKEND in version.tags and version_tags.WAITS_FOR not in version.tags
    )


def earlier_champions(client: MlflowClient, version: Any) -> list[Any]:
    """Those before this one that are still there and were not rolled back, the latest first."""
    versions = {int(other.version): other for other in all_versions(client, version.name)}
    line = []
    while version is not None:
        versions.pop(number := int(version.version), None)
        if replaced := version.tags.get(REPLACED_TAG):
            version = versions.get(int(replaced)) if replaced.isdecimal() else None
        else:  # versions without the tag followed one another in order
            version = versions.get(
                max((n for n, one in versions.items() if n < number and has_reigned(one)), default=0)
            )
        if version and version_tags.ROLLED_BACK not in version.tags:
            line.append(version)
    return line


def predecessor(client: MlflowClient, version: Any) -> Any | None:
    """Where a rollback from this version goes."""
    return next(iter(earlier_champions(client, version)), None)
