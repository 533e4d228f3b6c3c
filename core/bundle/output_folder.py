"""Protect the output folder: a bundle that passed stays there, and the next lies beside it until it has passed too."""

import shutil
from pathlib import Path

from kiln.core.bundle.manifest import Verification, check_replaceable, is_bundle, read_manifest
from kiln.core.bundle.model_card import keep_edited_card
from kiln.core.disk.files import atomic_folder, check_writable, link_or_copy

SUFFIX = ".candidate"


def standing(verification: Verification | None) -> int:
    """Rank a verdict: 2 for a pass, 1 for a challenger, which may since have been approved, and 0 for the rest."""
    if verification is None or verification.verdict == "fail":
        return 0
    return 2 if verification.verdict == "pass" else int(verification.faithful == "pass")


def holds_release(folder: Path) -> bool:
    return is_bundle(folder) and standing(read_manifest(folder).verification) > 0


def candidate_folder(folder: Path) -> Path:
    return folder.with_name(folder.name + SUFFIX)


def check_output(output: Path) -> None:
    check_replaceable(output)
    check_writable(output)
    if holds_release(output):
        check_replaceable(candidate_folder(output))


def install(candidate: Path, output: Path) -> None:
    check_replaceable(output)
    keep_edited_card(output, candidate)
    with atomic_folder(output) as scratch:
        candidate.replace(scratch)


def link_bundle(source: Path, destination: Path) -> None:
    with atomic_folder(destination) as scratch:
        shutil.copytree(source, scratch, copy_function=_link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, destination: str) -> None:
    """Link weights, which Kiln never writes into, and copy the small files, which people edit."""
    (link_or_copy if source.endswith(".safetensors") else shutil.copyfile)(Path(source), Path(destination))
