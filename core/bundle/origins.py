"""Where a bundle's checkpoint and data lie on this host. A bundle may be shared, so it does not say so itself."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.core.bundle.manifest import Manifest, TextKind
from kiln.core.data.samples import Samples
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.disk.files import fingerprint
from kiln.core.disk.home import Home
from kiln.core.disk.stored import load_results, save_results
from kiln.core.errors import InputError
from kiln.core.recipe import Data, is_packaged


@dataclass(frozen=True)
class Origin:
    """A bundle's checkpoint and data. Each is None where neither this host nor the bundle knows it."""

    model: str | None  # a hub id, or a folder
    data: str | None  # the calibration data's source
    base: str | None = None  # if the model is an adapter


def remember_origin(home: Home, build_key: str, origin: Origin) -> None:
    save_results(_note(home, build_key), Origin, origin)


def find_origin(home: Home, manifest: Manifest) -> Origin:
    if (note := _note(home, manifest.build_key)).is_file():
        return load_results(note, Origin)
    source = manifest.source
    return Origin(
        source.model, manifest.recipe.get("data", {}).get("source"), source.base.model if source.base else None
    )


def draw_again(manifest: Manifest, sources: Iterable[str | None], tokenizer: Any) -> Samples | None:
    """A bundle's calibration samples, from the first of these sources that still gives those very ones."""
    data = Data.model_validate(manifest.recipe.get("data", {}))
    options: dict[str, Any] = data.model_dump(include={"max_tokens", "seed", "column"})
    count = len(manifest.texts.rows) if manifest.texts else data.drawn
    for source in filter(None, dict.fromkeys(sources)):
        with suppress(InputError), _quietly():
            drawn = draw_samples(resolve_source(source), tokenizer, count=count, **options)
            if drawn.fingerprint() == manifest.data.fingerprint:
                return drawn
    return None


def traffic_folder(home: Home) -> Path:
    """The folder for every copy of traffic, so that pruning finds even those that a killed run has left."""
    (folder := home.cache / "traffic").mkdir(parents=True, exist_ok=True)
    return folder


def kind_of_text(home: Home, source: str) -> TextKind:
    if is_packaged(source):
        return "packaged"
    return "traffic" if Path(source).parent == traffic_folder(home) else "own"


def _note(home: Home, build_key: str) -> Path:
    return home.root / "origins" / f"{fingerprint(build_key)[:32]}.json"


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the sampler, whose warnings were shown when the bundle was made."""
    logger = logging.getLogger(draw_samples.__module__)
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
