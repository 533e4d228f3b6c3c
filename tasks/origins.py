"""Where a bundle's checkpoint and data lie on this host. A bundle may be shared, so it does not say so itself."""

from dataclasses import dataclass
from pathlib import Path

from kiln.core.checkpoint.manifest import Manifest
from kiln.core.evaluation.stored import load_results, save_results
from kiln.core.files import fingerprint
from kiln.tasks.home import Home


@dataclass(frozen=True)
class Origin:
    """Each is None where neither this host nor the bundle knows it."""

    model: str | None  # a hub id, or a folder
    data: str | None  # the calibration data's source


def remember_origin(home: Home, build_key: str, origin: Origin) -> None:
    save_results(_note(home, build_key), Origin, origin)


def find_origin(home: Home, manifest: Manifest) -> Origin:
    if (note := _note(home, manifest.build_key)).is_file():
        return load_results(note, Origin)
    return Origin(manifest.source.model, manifest.recipe.get("data", {}).get("source"))


def _note(home: Home, build_key: str) -> Path:
    return home.root / "origins" / f"{fingerprint(build_key)[:32]}.json"
