"""Hashes of a source's files, remembered so that a large model is read once."""

from collections.abc import Mapping
from pathlib import Path

from kiln.core.disk.files import HASHING_THREADS, atomic_file, files_sha256, fingerprint
from kiln.core.progress import Progress, no_progress


def hash_files(
    paths: Mapping[str, Path], memory: Path, progress: Progress = no_progress
) -> tuple[dict[str, str], bool]:
    """The hash of each file, and whether all of them were remembered."""
    notes = {name: memory / _identity(path.resolve()) for name, path in paths.items()}
    digests = {name: _remembered(note) for name, note in notes.items()}
    unknown = [name for name, digest in digests.items() if not digest]
    for done in range(0, len(unknown), HASHING_THREADS):
        progress(done, len(unknown), "files hashed")
        for name, digest in files_sha256(
            {name: paths[name] for name in unknown[done : done + HASHING_THREADS]}
        ).items():
            digests[name] = digest
            with atomic_file(notes[name]) as scratch:
                scratch.write_text(_sealed(notes[name], digest))
    return digests, not unknown


def _remembered(note: Path) -> str:
    """The hash in a note, or "" unless the note is as it was written, and for this file."""
    text = note.read_text(errors="replace") if note.is_file() else ""
    digest = text.partition(" ")[0]
    return digest if text == _sealed(note, digest) else ""


def _sealed(note: Path, digest: str) -> str:
    return f"{digest} {fingerprint(note.name, digest)}"


def _identity(path: Path) -> str:
    """A key that changes with the file: any write moves ctime, which no tool can set back as it can mtime."""
    stat = path.stat()
    return fingerprint(str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
