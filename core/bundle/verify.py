"""Check a bundle from its files alone: hashes, completeness, and the sanity of every scale."""

from pathlib import Path

from kiln.core.bundle.kinds import kind_of
from kiln.core.bundle.manifest import Manifest, damaged_files, describe_problems, read_manifest
from kiln.core.errors import UnsoundBundle
from kiln.core.progress import Progress, no_progress


def verify_bundle(bundle: Path, progress: Progress = no_progress) -> Manifest:
    if problems := find_problems(bundle, progress):
        error = UnsoundBundle(describe_problems(bundle, problems))
        error.problems = tuple(problems)
        raise error
    return read_manifest(bundle)


def find_problems(bundle: Path, progress: Progress = no_progress) -> list[str]:
    manifest = read_manifest(bundle)
    # Damaged files cannot be trusted to parse.
    return damaged_files(bundle, manifest) or kind_of(manifest).find_problems(bundle, manifest, progress)
