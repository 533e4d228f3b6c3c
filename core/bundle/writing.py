"""Write a bundle of any kind, whole or not at all, and tell whether a folder already holds it."""

from pathlib import Path
from types import EllipsisType

from kiln.core.bundle.kind import BundleKind, Contents
from kiln.core.bundle.kinds import kind_of
from kiln.core.bundle.manifest import Manifest, check_replaceable, damaged_files, is_bundle, read_manifest
from kiln.core.bundle.model_card import keep_edited_card
from kiln.core.disk.files import atomic_folder
from kiln.core.host.allocator import reuse_freed_memory
from kiln.core.progress import Progress, no_progress

# Where a bundle says that it lies: INC and the 1Cat fork find their files by absolute path.
# `...` is the folder that it is written to. With None it names no place, and `kiln serve` supplies one.
Address = Path | EllipsisType | None


def holds_build(folder: Path, build_key: str, address: Address = ...) -> bool:
    """Whether `folder` already is this very bundle, with every file whole, and written for `address`."""
    if not is_bundle(folder):
        return False
    manifest = read_manifest(folder)
    if manifest.build_key != build_key or damaged_files(folder, manifest):
        return False
    return kind_of(manifest).lies_at(folder, _place(folder, address), manifest)


def write_bundle(
    folder: Path,
    kind: BundleKind,
    contents: Contents,
    manifest: Manifest,
    progress: Progress = no_progress,
    address: Address = ...,
) -> None:
    """Write a bundle.

    `manifest` comes without its file hashes. An earlier bundle in `folder` stays until the new one is whole.
    """
    check_replaceable(folder)
    reuse_freed_memory()
    with atomic_folder(folder, resumable=True) as scratch:
        manifest = manifest.model_copy(update={"kind": kind.name})
        kind.write(scratch, _place(folder, address), contents, manifest, progress).write(scratch)
        check_replaceable(folder)
        keep_edited_card(folder, scratch)


def _place(folder: Path, address: Address) -> Path | None:
    place = folder if isinstance(address, EllipsisType) else address
    return place.resolve() if place else None
