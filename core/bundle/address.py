"""Where a bundle says that it lies. INC and the 1Cat fork find their files by absolute path."""

from pathlib import Path
from types import EllipsisType

# `...` is the folder that it is written to. With None it names no place, and `kiln serve` supplies one.
Address = Path | EllipsisType | None


def named_place(folder: Path, address: Address) -> Path | None:
    place = folder if isinstance(address, EllipsisType) else address
    return place.resolve() if place else None
