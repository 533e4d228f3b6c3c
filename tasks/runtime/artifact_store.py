"""The files at one of MLflow's artifact locations, moved one at a time and under limits that fit their sizes."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

from mlflow import MlflowClient
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from kiln.core.errors import KilnError, WriteError
from kiln.core.host.environment import temporary_environment
from kiln.core.secrets import without_secrets

ATTEMPTS, PAUSE_S = 3, 5
# A server spools a whole file, and answers only when its own store has it.
TIMEOUT_S, SLOWEST_BYTES_PER_S = 120, 5_000_000
MEBIBYTE = 2**20
SMALLEST_PART, MOST_PARTS = 10 * MEBIBYTE, 10_000  # MLflow's default, and S3's limit
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def local_folder(location: str) -> Path | None:
    parts = urlparse(location)
    if parts.scheme == "file":
        return Path(url2pathname(parts.path))
    return None if parts.scheme else Path(location)


class ArtifactStore:
    def __init__(self, client: MlflowClient, location: str) -> None:
        self.folder = local_folder(location)
        self.place = str(self.folder or without_secrets(location))
        self._files: Any = get_artifact_repository(location, client.tracking_uri)

    def sizes(self, below: str | None = None) -> dict[str, int]:
        """The size of every file, by its relative path."""
        sizes: dict[str, int] = {}
        for entry in self._files.list_artifacts(below):
            if entry.path not in (".", below):  # some stores list a folder within itself
                sizes |= self.sizes(entry.path) if entry.is_dir else {entry.path: entry.file_size or 0}
        return sizes

    def upload(self, file: Path, name: str) -> None:
        """Upload a file. `name` ends as `file` does."""
        folder = "/".join(PurePosixPath(name).parent.parts) or None
        with transfer_limits(file.stat().st_size):
            _persist(lambda: self._files.log_artifact(str(file), folder), f"write {name} to", self.place)

    def download(self, name: str, size: int, into: Path) -> Path:
        with transfer_limits(size):
            _persist(lambda: self._files.download_artifacts(name, str(into)), f"fetch {name} from", self.place, into)
        return into / name

    def clear(self) -> None:
        self._files.delete_artifacts()


@contextmanager
def transfer_limits(size: int) -> Iterator[None]:
    """Set time-outs for a transfer.

    MLflow takes them only from the environment, where the operator's own come first.
    """
    limits = {
        "MLFLOW_HTTP_REQUEST_TIMEOUT": TIMEOUT_S + size // SLOWEST_BYTES_PER_S,
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 1,  # each sends the whole file again, and `_persist` retries too
        "MLFLOW_MULTIPART_UPLOAD_CHUNK_SIZE": max(SMALLEST_PART, (size // MOST_PARTS // MEBIBYTE + 1) * MEBIBYTE),
    }
    with temporary_environment({name: str(value) for name, value in limits.items() if name not in os.environ}):
        yield


def _persist(move: Callable[[], object], action: str, place: str, into: Path | None = None) -> None:
    for attempt in range(1, ATTEMPTS + 1):
        try:
            move()
            return
        except Exception as error:  # each kind of store has its own
            # A download's cause comes only as text.
            if full := next((os.strerror(code) for code in _FULL if f"[Errno {code}]" in repr(error) + str(error)), ""):
                raise WriteError(
                    f"Cannot {action} MLflow's store: {full} at {into or place}. "
                    "Make room there, as with `kiln prune`, and try again."
                ) from None
            if attempt == ATTEMPTS:
                cause = " ".join(without_secrets(str(error)).split())[-300:]
                raise KilnError(
                    f"Cannot {action} MLflow's store at {place}, in {ATTEMPTS} attempts: {cause} "
                    "Check the store, and that its server has room for the file in its temporary folder."
                ) from None
        time.sleep(PAUSE_S * attempt)
