"""Return a model to an earlier champion."""

from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient

from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.by_hand import RESTART, check_files, check_unmoved, for_the_record, now, this_user
from kiln.tasks.registry.identity import is_same_bundle
from kiln.tasks.registry.lock import registry_lock
from kiln.tasks.registry.promotion import earlier_champions, was_champion
from kiln.tasks.registry.search import all_versions
from kiln.tasks.registry.version_tags import set_tags
from kiln.tasks.registry.versions import CHAMPION, find_version, no_such, resolve_version
from kiln.tasks.runtime.tracking import mlflow_client


@dataclass(frozen=True)
class Rollback:
    name: str
    version: int  # the champion now
    rolled_back: int | None  # None if that version was the champion already
    backend: str | None  # on which it was judged
    reason: str | None
    dry_run: bool
    failed_retest: bool = False

    @property
    def message(self) -> str:
        subject = f"Version {self.version} of {self.name}"
        if not self.rolled_back:
            return f"{subject} is the champion already. Nothing has changed."
        state = "would be" if self.dry_run else "is"
        warning = "It did not pass its last retest. " if self.failed_retest else ""
        return (
            f"{subject} {state} the champion again, in place of version {self.rolled_back}, which stays out until it "
            f"is approved. It was judged on the {self.backend} backend, and its files are whole. {warning}{RESTART}"
        )


def roll_back(home: Home, name: str, to: int | None = None, reason: str | None = None, *, dry_run: bool) -> Rollback:
    """Make version `to` the champion again. Without `to`, each call goes one further back."""
    reason, client = None if reason is None else for_the_record("reason", reason), mlflow_client(home)
    if not (champion := find_version(client, name)):
        raise no_such(client, f"champion of {name}")
    if to == int(champion.version):
        return Rollback(name, to, None, champion.tags.get(version_tags.BACKEND), reason, dry_run)
    line = earlier_champions(client, champion)
    earlier = _named(client, name, to) if to else next(iter(line), None)
    if not earlier:
        raise InputError(f"Version {champion.version} of {name} has no earlier champion in the registry. It stays.")
    check_files(home, earlier, "Go to another with --to, or release it again.")
    backend, failed = earlier.tags.get(version_tags.BACKEND), version_tags.FAILED_RETEST in earlier.tags
    done = Rollback(name, int(earlier.version), int(champion.version), backend, reason, dry_run, failed)
    if dry_run:
        return done
    # The champion's bundle may also be in versions that were judged under another engine or to another limit.
    others = (one for one in all_versions(client, name) if was_champion(one) and one.version != champion.version)
    same = [one for one in others if is_same_bundle(champion, one)]
    numbers = [one.version for one in line]
    passed_over = line[: numbers.index(earlier.version)] if earlier.version in numbers else []
    left = [champion, *(one for one in (*same, *passed_over) if not is_same_bundle(one, earlier))]
    record = {version_tags.ROLLED_BACK_BY: this_user(), version_tags.ROLLED_BACK_AT: now()}
    record |= {version_tags.ROLLBACK_REASON: reason} if reason else {}
    with registry_lock(client, name) as lock:
        check_unmoved(client, lock, champion)
        for version in left:  # first, or a run that ends now could promote the same bundle again
            set_tags(client, version, record | {version_tags.ROLLED_BACK: "true"})
        lock.confirm()
        client.set_registered_model_alias(name, CHAMPION, earlier.version)
    return done


def _named(client: MlflowClient, name: str, number: int) -> Any:
    version = resolve_version(client, f"models:/{name}/{number}")
    if version_tags.ROLLED_BACK in version.tags:
        advice = f"`kiln approve {name} --version {number} --reason TEXT` brings it back"
        raise InputError(f"Version {number} of {name} was rolled back itself. {advice}.")
    if not was_champion(version):
        others = (one for one in all_versions(client, name) if version_tags.ROLLED_BACK not in one.tags)
        known = ", ".join(map(str, sorted(int(one.version) for one in others if was_champion(one))[-10:]))
        raise InputError(f"Version {number} of {name} was never the champion. Give one that was: {known}.")
    return version
