"""What an approval and a rollback share: a person, a reason, and a look at the files before the alias moves."""

import getpass
import socket
from datetime import UTC, datetime
from typing import Any

from mlflow import MlflowClient

from kiln.core.disk.home import Home
from kiln.core.errors import InputError, KilnError
from kiln.core.secrets import without_secrets
from kiln.tasks.registry.lock import RegistryLock
from kiln.tasks.registry.stored_bundle import is_stored_whole
from kiln.tasks.registry.versions import CHAMPION, champion_number

MAX_CHARACTERS = 2000
RESTART = "Running servers keep the old weights until they are restarted."


def this_user() -> str:
    return f"{getpass.getuser()}@{socket.gethostname()}"


def now() -> str:
    """The time in UTC, in a form that sorts as text."""
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def for_the_record(what: str, text: str) -> str:
    if not 1 <= len(text.strip()) <= MAX_CHARACTERS:
        raise InputError(f"The {what} is recorded with the version. Give it in 1 to {MAX_CHARACTERS:,} characters.")
    return without_secrets(text.strip())


def check_files(home: Home, version: Any, advice: str) -> None:
    """Refuse a version that is damaged in the store, from which servers will fetch, or in any hash."""
    if not is_stored_whole(home, version, hashed=True):
        raise KilnError(f"Version {version.version} of {version.name} is damaged, so the champion stays. {advice}")


def check_unmoved(client: MlflowClient, lock: RegistryLock, champion: Any | None) -> None:
    if champion_number(client, lock.model) != (champion and int(champion.version)):
        raise KilnError(f"The {CHAMPION} of {lock.model} has just been moved by someone else. Look, and try again.")
