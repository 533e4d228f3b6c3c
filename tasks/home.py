"""KILN_HOME: where Kiln keeps its cache, bundles, logs, and the data of its own Prefect and MLflow."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kiln.core.errors import InputError

HOME_VARIABLE = "KILN_HOME"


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


def open_home() -> Home:
    home = Home(Path(os.environ.get(HOME_VARIABLE) or "~/.kiln").expanduser().resolve())
    if "?" in str(home.root):
        raise InputError(f"A database address cannot hold the ? in {home.root}. Set {HOME_VARIABLE} to another folder.")
    try:
        # Private, because the cache holds the tokens of users' data.
        home.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for folder in (home.cache, home.logs, home.prefect, home.mlflow):
            folder.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=home.root).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {home.root}: {error.strerror}. Set {HOME_VARIABLE} to a folder that you can write to."
        ) from None
    return home
