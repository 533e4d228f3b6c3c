"""KILN_HOME: where Kiln keeps its cache, bundles, logs, and the data of its own Prefect and MLflow."""

import os
import stat
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kiln.core.errors import InputError

HOME_VARIABLE = "KILN_HOME"
FOLDERS = ("cache", "bundles", "logs", "running", "origins", "prefect", "mlflow")
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


@dataclass(frozen=True)
class Home:
    root: Path

    @property
    def cache(self) -> Path:
        return self.root / "cache"

    @property
    def bundles(self) -> Path:
        return self.root / "bundles"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def running(self) -> Path:
        return self.root / "running"

    @property
    def prefect(self) -> Path:
        return self.root / "prefect"

    @property
    def mlflow(self) -> Path:
        return self.root / "mlflow"


def find_home() -> Home:
    """Where it is, whether or not it exists."""
    return Home(Path(os.environ.get(HOME_VARIABLE) or "~/.kiln").expanduser().resolve())


def open_home() -> Home:
    home = find_home()
    if "?" in str(home.root):
        raise InputError(f"A database address cannot hold the ? in {home.root}. Set {HOME_VARIABLE} to another folder.")
    try:
        home.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in FOLDERS:
            (home.root / name).mkdir(mode=0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=home.root).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {home.root}: {error.strerror}. Set {HOME_VARIABLE} to a folder that you can write to."
        ) from None
    _make_private(home.root)
    return home


def _make_private(root: Path) -> None:
    """Close the home to other users.

    The cache holds the tokens of users' data. A root that holds anything else too is not Kiln's to close.
    """
    with suppress(OSError):
        if all(path.name in FOLDERS or path.name.lstrip(".").startswith("servers.") for path in root.iterdir()):
            _close(root)
    for folder in (root / name for name in FOLDERS):
        _close(folder)
        if all(path.stat().st_mode & _OTHERS for path in (folder, folder.resolve().parent)):
            raise InputError(
                f"Other users can read {folder}, where Kiln keeps private data, and this user cannot change that. "
                f"Set {HOME_VARIABLE} to a folder of your own, on a file system that has permissions."
            )


def _close(folder: Path) -> None:
    """Take away others' rights, unless the sticky bit marks a folder that is everybody's, such as /tmp."""
    mode = stat.S_IMODE(folder.stat().st_mode)
    if mode & _OTHERS and not mode & stat.S_ISVTX:
        with suppress(OSError):  # only its owner may
            folder.chmod(mode & ~_OTHERS)
