"""One mover of a champion at a time, across hosts. MLflow has no locks, but of two who create one name, one fails."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from uuid import uuid4

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.core.errors import KilnError

# Its holder renews it several times in this span. One that stays unchanged was left by a process that died.
STALE_S = 30
DEADLINE_S = 600
POLL_S = 0.1
OWNER_TAG, RENEWED_TAG = "kiln.owner", "kiln.renewed"
_GONE = "RESOURCE_DOES_NOT_EXIST"


@dataclass(frozen=True)
class RegistryLock:
    client: MlflowClient
    model: str
    token: str = field(default_factory=lambda: uuid4().hex)

    @property
    def name(self) -> str:
        return f"{self.model}.lock"  # no recipe's name has a dot

    def confirm(self) -> None:
        """Raise unless the lock is still ours. Call before each change: a silent holder is taken for dead."""
        if not self.is_ours():
            raise KilnError(
                f"Another process has taken over the lock on {self.model}, as this one was silent for {STALE_S} s. "
                "This one has stopped before its next change. Try again."
            )

    def is_ours(self) -> bool:
        return (self.state() or {}).get(OWNER_TAG) == self.token

    def state(self) -> dict[str, str] | None:
        """The holder's tags. None while nobody holds the lock."""
        try:
            held = self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code != _GONE:
                raise
            return None
        return {**held.tags, "created": str(held.creation_timestamp)}


@contextmanager
def registry_lock(client: MlflowClient, name: str) -> Iterator[RegistryLock]:
    lock, released = RegistryLock(client, name), threading.Event()
    try:
        _wait_for(lock)
        threading.Thread(target=_renew, args=(lock, released), daemon=True).start()
        yield lock
    finally:
        released.set()
        with suppress(MlflowException):  # it then goes stale
            if lock.is_ours():
                client.delete_registered_model(lock.name)


def _wait_for(lock: RegistryLock) -> None:
    seen, seen_at = None, (began := time.monotonic())
    while not _take(lock):
        state, now = lock.state(), time.monotonic()
        if state and state.get(OWNER_TAG) == lock.token:  # the first answer was lost, and the request sent again
            return
        if state != seen:
            seen, seen_at = state, now
        elif state and now - seen_at > STALE_S:
            _break(lock)
        if now - began > DEADLINE_S:
            raise KilnError(
                f"Another process has held the lock on {lock.model} for {DEADLINE_S} s, and still does. "
                "Try again when its run or its `kiln prune` has ended."
            )
        time.sleep(POLL_S)


def _take(lock: RegistryLock) -> bool:
    try:
        lock.client.create_registered_model(lock.name, {OWNER_TAG: lock.token}, "Kiln is moving this model's champion.")
    except MlflowException as error:
        # MLflow looks up the model that was in the way, and says that it is gone if its holder has just let go.
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", _GONE):
            raise
        return False
    return True


def _break(lock: RegistryLock) -> None:
    try:
        lock.client.delete_registered_model(lock.name)
    except MlflowException as error:
        if error.error_code != _GONE:
            raise KilnError(
                f"A process that died has left its lock on {lock.model}, and MLflow refuses to remove it "
                f"({error.error_code}). Have its owner or an administrator delete the registered model {lock.name}."
            ) from None


def _renew(lock: RegistryLock, released: threading.Event) -> None:
    while not released.wait(STALE_S / 6):
        with suppress(MlflowException):
            if not lock.is_ours():
                return
            lock.client.set_registered_model_tag(lock.name, RENEWED_TAG, uuid4().hex)
