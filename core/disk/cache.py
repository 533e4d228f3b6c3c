"""Stage outputs, kept by the hash of their inputs. Prefect's own cache would return a path whose files are gone."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kiln.core.disk.files import atomic_folder, fingerprint, folder_sha256, write_json

log = logging.getLogger(__name__)

CONTENTS = "contents.json"
BASELINES = "baselines"  # entries that could not be made again, since their text or engine may be gone
LOCK_SUFFIX = ".building"
KILN_VERSION = version("gaudi-kiln")
# Raise a method's version when the same inputs give another output. Nothing else in an upgrade costs a user's cache.
METHOD_VERSIONS = {
    "import": 1,
    "dataset": 4,
    "measure": 3,
    "recordings": 1,
    "sensitivity": 2,
    "scales": 1,
    "tune": 5,
    "prepare": 2,
    "dequantize": 1,
    "benchmark": 4,
    "reference": 4,
    "simulation": 1,
    "drift": 2,
}

HashFolder = Callable[[Path], dict[str, str]]


def input_key(method: str, *inputs: Any) -> str:
    """The key of what `method` makes of these inputs."""
    return fingerprint(method, METHOD_VERSIONS[method], *inputs)


@dataclass(frozen=True)
class Entry:
    folder: Path

    def is_whole(self, hash_folder: HashFolder = folder_sha256) -> bool:
        try:
            found = hash_folder(self.folder)
            found.pop(CONTENTS, None)
            return bool(json.loads((self.folder / CONTENTS).read_bytes()) == found)
        except (OSError, ValueError):
            return False

    def locked(self) -> AbstractContextManager[object]:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder.with_name(f".{self.folder.name}{LOCK_SUFFIX}"))
        try:
            return lock.acquire(timeout=0)
        except Timeout:
            log.info("Another run is working on the same files. Waiting for it.")
            return lock.acquire()

    def ensure(self, build: Callable[[Path], object], hash_folder: HashFolder = folder_sha256) -> bool:
        """Have `build` fill an empty folder, unless the entry is whole already. True if it was reused."""
        with self.locked():
            if self.is_whole(hash_folder):
                self.folder.touch()  # pruning goes by the last use
                return True
            if self.folder.exists():
                log.warning("The cached files in %s are damaged, and will be made again.", self.folder)
            with atomic_folder(self.folder) as scratch:
                build(scratch)
                write_json(scratch / CONTENTS, hash_folder(scratch))
            return False


def cache_entry(cache: Path, kind: str, key: str) -> Entry:
    return Entry(cache / kind / key[:32])
