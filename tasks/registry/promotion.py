"""The line of champions: add a version, and move an alias to it."""

from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.tasks.registry import version_tags
from kiln.tasks.registry.copies import copy_to_registry, discard_copy
from kiln.tasks.registry.identity import is_same_bundle
from kiln.tasks.registry.lock import RegistryLock, registry_lock
from kiln.tasks.registry.search import all_versions
from kiln.tasks.registry.version_tags import set_tags
from kiln.tasks.registry.versions import CHALLENGER, CHAMPION, Release, champion_number, find_version
from kiln.tasks.runtime.tracking import Tracker


def promote_over(
    tracker: Tracker, name: str, bundle: Path, tags: dict[str, str], baseline: int | None
) -> Release | None:
    """Register a bundle as the champion, in place of version `baseline`. None if another run was quicker."""
    client = tracker.client
    if champion_number(client, name) != baseline:
        return None
    model_id = copy_to_registry(tracker, name, bundle, tags)
    with registry_lock(client, name) as lock:
        if champion_number(client, name) == baseline:
            version = add_version(tracker, name, model_id, tags)
            make_champion(client, version, lock)
            return Release(name, int(version.version))
    discard_copy(client, model_id)
    return None


def add_version(tracker: Tracker, name: str, model_id: str, tags: dict[str, str]) -> Any:
    """Add a version without an alias. That moves last, so it never names what is not whole."""
    client = tracker.client
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    return client.create_model_version(name, f"models:/{model_id}", tracker.run_id, tags, model_id=model_id)


def make_champion(client: MlflowClient, version: Any, lock: RegistryLock) -> None:
    """Move the alias to a version. If it has the champion's bundle it replaces that in the line, for rollbacks."""
    name, tags = version.name, {}
    champion = find_version(client, name)
    if champion and is_same_bundle(version, champion):
        inherited = {version_tags.RECIPE, version_tags.BASE_DATA} & champion.tags.keys() - version.tags.keys()
        tags = {key: champion.tags[key] for key in inherited}
        champion = predecessor(client, champion)
    set_tags(client, version, tags | {version_tags.REPLACED: str(champion.version) if champion else "none"})
    lock.confirm()
    client.set_registered_model_alias(name, CHAMPION, version.version)
    # A challenger with other weights still waits. One with these has been overtaken.
    waiting = find_version(client, name, CHALLENGER)
    if waiting and waiting.tags.get(version_tags.SOURCE) == version.tags.get(version_tags.SOURCE):
        client.delete_registered_model_alias(name, CHALLENGER)


def was_champion(version: Any) -> bool:
    """Whether a version is or was the champion. One in transit has no backend, and a challenger still waits."""
    return version_tags.REPLACED in version.tags or (
        version_tags.BACKEND in version.tags and version_tags.WAITS_FOR not in version.tags
    )


def earlier_champions(client: MlflowClient, version: Any) -> list[Any]:
    """The champions before this version that are still there and were not rolled back, the latest first."""
    versions = {int(other.version): other for other in all_versions(client, version.name)}
    line = []
    while version is not None:
        versions.pop(number := int(version.version), None)
        if replaced := version.tags.get(version_tags.REPLACED):
            version = versions.get(int(replaced)) if replaced.isdecimal() else None
        else:  # versions without the tag followed one another in order
            version = versions.get(
                max((n for n, one in versions.items() if n < number and was_champion(one)), default=0)
            )
        if version and version_tags.ROLLED_BACK not in version.tags:
            line.append(version)
    return line


def predecessor(client: MlflowClient, version: Any) -> Any | None:
    """Where a rollback from this version goes."""
    return next(iter(earlier_champions(client, version)), None)
