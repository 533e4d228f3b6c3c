"""Bounded reads, hashing, and writes that appear whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kiln.core.errors import InputError, WriteError

HASHING_THREADS = 4


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(content) > limit:
        raise InputError(f"{path} is larger than the limit of {limit:,} bytes. Check that it is the right file.")
    return content


def unreadable(path: Path | str, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist. Check the path.")
    if isinstance(error, IsADirectoryError):
        return InputError(f"{path} is a folder. Name a file in it.")
    return InputError(f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions.")


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def files_sha256(paths: Mapping[str, Path]) -> dict[str, str]:
    """Hash files, several at a time: one thread hashes more slowly than a disk reads."""
    with ThreadPoolExecutor(HASHING_THREADS) as pool:
        return dict(zip(paths, pool.map(file_sha256, paths.values()), strict=True))


def folder_sha256(folder: Path, known: Mapping[str, str] | None = None) -> dict[str, str]:
    """The hash of every file under `folder`, by relative path. Those that are `known` are not read."""
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    digests = {
        **(known or {}),
        **files_sha256({name: path for name, path in paths.items() if name not in (known or {})}),
    }
    return {name: digests[name] for name in paths}


def fingerprint(*values: Any) -> str:
    """A stable hash of JSON-serialisable values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def check_writable(folder: Path) -> None:
    """Refuse now a folder that could not be created or replaced later. Creates nothing."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to write into.")
    if Path.cwd().is_relative_to(folder.resolve()):
        raise InputError(f"{folder} is replaced as a whole, so it cannot hold the working folder. Give one below that.")
    if os.path.ismount(folder):
        raise InputError(f"{folder} is a mount point, which cannot be replaced as a whole. Give a folder inside it.")
    parent = next(parent for parent in folder.absolute().parents if parent.exists())
    if not parent.is_dir():
        raise InputError(f"Cannot create {folder}: {parent} is a file. Choose another folder.")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {parent}: permission denied. Choose another folder.")


def check_file_writable(path: Path) -> None:
    """Refuse now a file that could not be written after long work."""
    parent = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write the file {path}. Give a file's name, in a folder that you can write to.")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


@contextmanager
def atomic_folder(path: Path, *, resumable: bool = False) -> Iterator[Path]:
    """Yield an empty scratch folder that replaces `path` if the block succeeds.

    Whatever was at `path` is deleted, so the caller must first check that it is Kiln's to replace.
    A `resumable` scratch folder keeps what a writer left in it that was killed or ran out of room.
    """
    path = path.resolve()
    scratch, replaced, lock = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "replaced", "lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(lock).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is writing {path}. Wait for it, or choose another folder.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent}: {error.strerror}. Choose another folder.") from None
    with held:
        keep = False
        try:
            # Left by a writer that was killed; if that was between the two renames below, `replaced` is the only copy.
            if replaced.exists() and not path.exists():
                replaced.rename(path)
            for leftover in [replaced] if resumable else [replaced, scratch]:
                shutil.rmtree(leftover, ignore_errors=True)
            scratch.mkdir(exist_ok=True)
            yield scratch
            if path.exists():
                path.rename(replaced)
            scratch.rename(path)
            shutil.rmtree(replaced, ignore_errors=True)
        except BaseException as error:
            is_killed = not isinstance(error, Exception) and type(error) is not KeyboardInterrupt
            keep = resumable and (is_killed or isinstance(error, OSError | WriteError))
            raise
        finally:
            if replaced.exists() and not path.exists():  # interrupted between the two renames
                replaced.rename(path)
            if not keep:
                shutil.rmtree(scratch, ignore_errors=True)
            lock.unlink(missing_ok=True)


def link_or_copy(source: Path, destination: Path) -> None:
    """Give a file a second name, if the file system can. Kiln replaces files, and never writes into one."""
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)
