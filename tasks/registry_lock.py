"""One mover of a champion at a time, across hosts. MLflow has no locks, but of two who create one name, one fails."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

# It is held for a few requests. One that stays unchanged this long was left by a process that died.
STALE_S = 30
POLL_S = 0.1


@contextmanager
def registry_lock(client: MlflowClient, name: str) -> Iterator[None]:
    lock = f"{name}.lock"  # no recipe's name has a dot
    holder, seen_at = None, time.monotonic()
    while not _take(client, lock):
        with suppress(MlflowException):  # released meanwhile
            if (created := client.get_registered_model(lock).creation_timestamp) != holder:
                holder, seen_at = created, time.monotonic()
            elif time.monotonic() - seen_at > STALE_S:
                client.delete_registered_model(lock)
        time.sleep(POLL_S)
    try:
        yield
    finally:
        with suppress(MlflowException):
            client.delete_registered_model(lock)


def _take(client: MlflowClient, lock: str) -> bool:
    try:
        client.create_registered_model(lock, description="Kiln is moving this model's champion.")
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
        return False
    return True
