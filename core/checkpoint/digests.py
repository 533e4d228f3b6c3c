"""Hashes of a source's files, remembered so that a large model is read once."""

from collections.abc import Sequence
from pathlib import Path

from kiln.core.files import atomic_file, file_sha256, fingerprint
from kiln.core.progress import Progress, no_progress

SHA256_HEX_DIGITS = 64


def hash_files(
    folder: Path, names: Sequence[str], memory: Path, progress: Progress = no_progress
) -> tuple[dict[str, str], bool]:
    """The hash of each file, and whether all of them were remembered."""
    digests, all_remembered = {}, True
    for done, name in enumerate(names):
        path = (folder / name).resolve()
        stat = path.stat()
        # Any write moves ctime, and no tool can set it back as `touch` does mtime.
        note = memory / fingerprint(str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest = note.read_text(errors="replace") if note.is_file() else ""
        if len(digest) != SHA256_HEX_DIGITS:
            progress(done, len(names), "files hashed")
            digest, all_remembered = file_sha256(path), False
            with atomic_file(note) as scratch:
                scratch.write_text(digest)
        digests[name] = digest
    return digests, all_remembered
