"""Which large files of an unfinished folder are whole, so that writing can go on after a kill or a full disk."""

import json
import shutil
from pathlib import Path

from kiln.core.disk.files import file_sha256, folder_sha256, write_json

LEDGER = ".written.json"


class Ledger:
    """Opening it clears the folder of all but the files that a writer with the same `key` finished."""

    def __init__(self, folder: Path, key: str) -> None:
        self.folder, self._key = folder, key
        try:
            earlier = json.loads((folder / LEDGER).read_bytes())
            claimed = dict(earlier["files"]) if earlier["key"] == key else {}
        except (OSError, ValueError, KeyError, TypeError):
            claimed = {}
        self._digests: dict[str, str] = {}
        for path in sorted(folder.rglob("*"), reverse=True):  # a folder comes after what it holds
            name = self._name(path)
            if path.is_dir():
                if not any(path.iterdir()):
                    shutil.rmtree(path)
            elif name in claimed and claimed[name] == file_sha256(path):
                self._digests[name] = claimed[name]
            elif name != LEDGER:
                path.unlink()

    def has(self, path: Path) -> bool:
        return self._name(path) in self._digests

    def add(self, path: Path) -> None:
        self._digests[self._name(path)] = file_sha256(path)
        write_json(self.folder / LEDGER, {"key": self._key, "files": self._digests})

    def digests(self) -> dict[str, str]:
        """Of every file in the folder, entered or not."""
        found = folder_sha256(self.folder, known=self._digests)
        found.pop(LEDGER, None)
        return found

    def close(self) -> None:
        (self.folder / LEDGER).unlink(missing_ok=True)

    def _name(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()
