"""Record what is finished in a folder, so that work can go on after a kill or a full disk."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from kiln.core.disk.files import folder_sha256, write_json

LEDGER = ".written.json"


class Ledger:
    """Each entry vouches for the first bytes of a file by their hash, and may carry a JSON note.

    Opening it clears the folder of all but the bytes that a writer with the same `key` entered.
    """

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self._key = folder, key
        self._entries: dict[Path, tuple[int, Any, Any]] = {}  # size, running SHA-256, note
        folder.mkdir(parents=True, exist_ok=True)
        try:
            earlier = json.loads((folder / LEDGER).read_bytes())
            files = earlier["files"].items() if earlier["key"] == key else ()
            claimed = {folder / name: (int(size), digest, note) for name, (size, digest, note) in files}
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            claimed = {}
        for path in sorted(folder.rglob("*"), reverse=True):  # a folder comes after what it holds
            if path.is_dir():
                if not any(path.iterdir()):
                    path.rmdir()
            elif path != folder / LEDGER and not (path in claimed and self._take_over(path, *claimed[path])):
                path.unlink()

    @property
    def notes(self) -> dict[Path, Any]:
        """The note of every file that is entered."""
        return {path: note for path, (_, _, note) in self._entries.items()}

    def has(self, path: Path) -> bool:
        return path in self._entries

    def add(self, path: Path, note: Any = None, digest: Any = None) -> None:
        """Enter the file as it is now. A writer that has its running SHA-256 gives that, and spares reading it."""
        self._entries[path] = path.stat().st_size, digest.copy() if digest else _sha256(path), note
        self._save()

    def running_digest(self, path: Path) -> Any:
        """The SHA-256 of what the file holds, for a writer that appends to it."""
        return self._entries[path][1].copy() if self.has(path) else hashlib.sha256()

    def remove(self, *paths: Path) -> None:
        """Delete these files, and their entries."""
        for path in paths:
            self._entries.pop(path, None)
            path.unlink(missing_ok=True)
        self._save()

    def digests(self) -> dict[str, str]:
        """The hash of every file in the folder, entered or not."""
        found = folder_sha256(self.folder, known={name: digest for name, (_, digest, _) in self._stored().items()})
        found.pop(LEDGER, None)
        return found

    def close(self) -> None:
        """Leave the folder as finished, without its ledger."""
        (self.folder / LEDGER).unlink(missing_ok=True)

    def _take_over(self, path: Path, size: int, expected: str, note: Any) -> bool:
        if path.stat().st_size > size >= 0:
            os.truncate(path, size)
        if (digest := _sha256(path)).hexdigest() == expected:
            self._entries[path] = size, digest, note
        return self.has(path)

    def _stored(self) -> dict[str, tuple[int, str, Any]]:
        return {
            path.relative_to(self.folder).as_posix(): (size, digest.hexdigest(), note)
            for path, (size, digest, note) in sorted(self._entries.items())
        }

    def _save(self) -> None:
        write_json(self.folder / LEDGER, {"key": self._key, "files": self._stored()})


def _sha256(path: Path) -> Any:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256")
