"""Return a model to the champion before the present one."""

from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient

from kiln.core.errors import InputError, KilnError
from kiln.tasks.home import Home
from kiln.tasks.promotion import predecessor
from kiln.tasks.registry import (
    CHAMPION,
    all_versions,
    champion_number,
    find_version,
    is_stored_whole,
    no_such,
)
from kiln.tasks.registry_lock import registry_lock
from kiln.tasks.tracking import mlflow_client

ROLLED_BACK_TAG = "kiln.rolled_back"


@dataclass(frozen=True)
class Rollback:
    name: str
    version: int  # the champion now
    rolled_back: int
    backend: str | None  # on which that champion passed


def roll_back(home: Home, name: str) -> Rollback:
    """Each call goes one further back."""
    client = mlflow_client(home)
    if not (champion := find_version(client, name)):
        raise no_such(client, f"champion of {name}")
    if not (earlier := predecessor(client, champion)):
        raise InputError(f"Version {champion.version} of {name} has no earlier champion in the registry. It stays.")
    if not is_stored_whole(home, earlier):
        raise KilnError(f"Version {earlier.version} of {name} is damaged, so the champion stays. Release it again.")
    with registry_lock(client, name):
        if champion_number(client, name) != int(champion.version):
            raise KilnError(f"The champion of {name} has just been moved by someone else. Look, and try again.")
        client.set_registered_model_alias(name, CHAMPION, earlier.version)
    client.set_model_version_tag(name, champion.version, ROLLED_BACK_TAG, "true")
    return Rollback(name, int(earlier.version), int(champion.version), earlier.tags.get("kiln.backend"))


def standing_rollback(client: MlflowClient, name: str) -> Any | None:
    """The newest version that passed, if it was rolled back. While there is one, recalibration holds still."""
    judged = [version for version in all_versions(client, name) if "kiln.backend" in version.tags]
    newest = max(judged, key=lambda version: int(version.version), default=None)
    is_held = newest and ROLLED_BACK_TAG in newest.tags and int(newest.version) != champion_number(client, name)
    return newest if is_held else None
