"""A person makes a challenger, or a version that was rolled back, the champion."""

from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient

from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.by_hand import RESTART, check_files, check_unmoved, for_the_record, now
from kiln.tasks.registry.holds import lift_holds
from kiln.tasks.registry.lock import registry_lock
from kiln.tasks.registry.promotion import make_champion, was_champion
from kiln.tasks.registry.stored_bundle import stored_manifest
from kiln.tasks.registry.version_tags import set_tags
from kiln.tasks.registry.versions import CHALLENGER, find_version, no_such, resolve_version
from kiln.tasks.runtime.tracking import mlflow_client


@dataclass(frozen=True)
class Approval:
    name: str
    version: int  # the champion now
    replaced: int | None
    approved_by: str
    reason: str
    backend: str  # on which it was judged
    mlflow_run_id: str  # that judged it

    @property
    def message(self) -> str:
        place = f", in place of version {self.replaced}" if self.replaced else ""
        return (
            f"Version {self.version} of {self.name} is the champion{place}. It was judged on the {self.backend} "
            f"backend, and {self.approved_by} approved it: {self.reason}\n{RESTART}"
        )


def approve_version(home: Home, name: str, reason: str, approver: str, number: int | None = None) -> Approval:
    """Make version `number`, or the challenger, the champion. One that failed or was never judged is refused."""
    reason, approver = for_the_record("reason", reason), for_the_record("approver's name", approver)
    client = mlflow_client(home)
    champion = find_version(client, name)
    version = _named(client, name, number, champion) if number else _challenger(client, name, champion)
    if failed_in := version.tags.get(version_tags.FAILED_RETEST):
        raise InputError(
            f"Version {version.version} of {name} did not pass when it was last judged, in the MLflow run {failed_in}. "
            f"Judge it again with `kiln promote models:/{name}/{version.version}`."
        )
    check_files(home, version, "Release it again.")
    record = {version_tags.APPROVED_BY: approver, version_tags.APPROVAL_REASON: reason, version_tags.APPROVED_AT: now()}
    with registry_lock(client, name) as lock:
        check_unmoved(client, lock, champion)
        set_tags(client, version, record)
        make_champion(client, version, lock)
        if manifest := stored_manifest(home, version):
            lift_holds(client, name, manifest)
    replaced, backend = champion and int(champion.version), version.tags[version_tags.BACKEND]
    return Approval(name, int(version.version), replaced, approver, reason, backend, version.run_id)


def _challenger(client: MlflowClient, name: str, champion: Any | None) -> Any:
    if waiting := find_version(client, name, CHALLENGER):
        return waiting
    if not champion:
        raise no_such(client, f"challenger of {name}")
    raise InputError(
        f"No challenger of {name} waits, and version {champion.version} is the champion. "
        "For a version that was rolled back, give its number with --version."
    )


def _named(client: MlflowClient, name: str, number: int, champion: Any | None) -> Any:
    version, subject = resolve_version(client, f"models:/{name}/{number}"), f"Version {number} of {name}"
    if champion and champion.version == version.version:
        raise InputError(f"{subject} is the champion already.")
    if version_tags.BACKEND not in version.tags:
        raise InputError(f"{subject} has not been judged. Run `kiln promote models:/{name}/{number}` first.")
    if was_champion(version) and version_tags.ROLLED_BACK not in version.tags:
        raise InputError(f"{subject} is an earlier champion. Return to it with `kiln rollback {name} --to {number}`.")
    return version
