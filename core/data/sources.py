"""What a `--data` value names: a file, a folder, a dataset on the Hugging Face hub, or the packaged texts."""

import difflib
import fnmatch
import logging
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kiln.core.data.chats import Chat, Row, RowError
from kiln.core.data.formats.files import DataFile
from kiln.core.data.formats.readers import (
    READABLE,
    format_by_name,
    is_data_file,
    may_be_data,
    read_records,
)
from kiln.core.data.options import Options, choose_split, split_options
from kiln.core.data.rows import Leftovers, read_rows
from kiln.core.disk.files import file_sha256, fingerprint, unreadable
from kiln.core.errors import InputError
from kiln.core.progress import Progress, no_progress

log = logging.getLogger(__name__)

BUILTIN = {
    f"builtin:{name}": Path(__file__).parent / "builtin" / f"{name}.jsonl"
    for name in ("calibration", "evaluation", "search")
}
HUB_ID = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
URL = re.compile(r"[\w+.-]+://")
MAX_FOLDER_ENTRIES = 200_000
MAX_SOURCE_BYTES = 10**12
SAVED_STATE = "state.json"  # in a folder from `save_to_disk`
MEGABYTE = 1_000_000


@dataclass(frozen=True)
class Source(ABC):
    name: str  # as the user gave it
    options: Options

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes with the content or the options, but not when a file is moved or touched."""

    @abstractmethod
    def files(self, progress: Progress = no_progress) -> dict[str, Path]:
        """The files on this machine, in reading order, by the names that messages use."""

    def rows(
        self, column: str | None = None, progress: Progress = no_progress, leftovers: Leftovers | None = None
    ) -> Iterator[tuple[str, list[Row]]]:
        """For each record, where it is and the rows that it holds."""
        column = self.options.column or column
        files = self.files(progress)
        total, before = sum(map(_size, files.values())), 0

        def report(position: int) -> None:
            progress((before + position) // MEGABYTE, total // MEGABYTE, "MB read")

        for name, path in files.items():
            file = DataFile(path, name, column, self.options.rows, report if total >= MEGABYTE else None)
            for place, record in read_records(file):
                try:
                    yield place, [_beside(row, path) for row in read_rows(record, column, leftovers)]
                except RowError as error:
                    raise error.at(place) from None
                except RecursionError:
                    raise InputError(f"{place}: nested too deeply. Remove the row.") from None
            before += _size(path)


def _beside(row: Row, path: Path) -> Row:
    return replace(row, folder=str(path.parent)) if isinstance(row, Chat) and row.images else row


@dataclass(frozen=True)
class LocalSource(Source):
    paths: dict[str, Path]

    def fingerprint(self) -> str:
        contents = []
        for name, path in self.paths.items():
            try:
                contents.append((format_by_name(name), file_sha256(path)))
            except OSError as error:
                raise unreadable(name, error) from None
        return fingerprint(contents, self.options.column, self.options.rows)

    def files(self, progress: Progress = no_progress) -> dict[str, Path]:
        return self.paths


@dataclass(frozen=True)
class HubSource(Source):
    repository: str
    commit: str
    file_names: tuple[str, ...]

    def fingerprint(self) -> str:
        return fingerprint(self.commit, self.file_names, self.options.column, self.options.rows)

    def files(self, progress: Progress = no_progress) -> dict[str, Path]:
        from kiln.core.data.hub import download

        paths = {}
        for done, name in enumerate(self.file_names):
            progress(done, len(self.file_names), "files downloaded")
            paths[f"{self.repository}/{name}"] = download(self.repository, self.commit, name)
        return paths


def resolve_source(source: str) -> Source:
    """Check that the source exists, without reading or downloading its data."""
    if URL.match(source.strip()):  # not repeated in the message, since it may hold a password or a token
        raise InputError("The data source is a URL. Download the file, or name a Hugging Face dataset as OWNER/NAME.")
    location, options = (source, Options()) if os.path.lexists(source) else split_options(source.strip())
    if not location:
        raise InputError("The data source is empty. Name a file, a folder or a Hugging Face dataset.")
    path = BUILTIN.get(location) or Path(os.path.expanduser(location))  # noqa: PTH111, which raises for an unknown user
    if os.path.lexists(path):
        if (path / "dataset_dict.json").is_file():
            split = choose_split(
                location,
                {inner.parent.name: [inner.parent.name] for inner in sorted(path.glob(f"*/{SAVED_STATE}"))},
                options.split,
            )[0]
            path, location = path / split, str(Path(location, split))
        elif options.config or options.split:
            raise InputError(f"{source}: config and split apply to hub datasets. Use #files=PATTERN for a folder.")
        return LocalSource(source, options, _local_files(path, location, options))
    if location.startswith("builtin:"):
        raise InputError(f"There are no packaged texts named {location}. Use {' or '.join(BUILTIN)}.")
    match = HUB_ID.fullmatch(location)
    if match is None or format_by_name(match["repository"]):
        raise InputError(_missing_path(path))

    from kiln.core.data.hub import HubLookupError, find_files

    # The owner is a folder here, so a mistyped path is far likelier than a dataset; "@main" says otherwise.
    if os.path.isdir(match["owner"]) and not match["revision"]:  # noqa: PTH112
        raise InputError(f"{_missing_path(path)} For the Hugging Face dataset of this name, write {location}@main.")
    try:
        commit, file_names = find_files(match["repository"], match["revision"], options)
    except HubLookupError as error:
        raise InputError(f"{location} is not a file or folder in {Path.cwd()}, and {error}") from None
    return HubSource(source, options, match["repository"], commit, tuple(file_names))


def _local_files(path: Path, name: str, options: Options) -> dict[str, Path]:
    try:
        path.stat()
        if path.is_dir():
            paths = {str(Path(name, inner)): (path / inner).absolute() for inner in _data_files_in(path, options)}
        elif options.files:
            raise InputError(f"{name} is one file, and #files applies to a folder. Remove it.")
        else:
            paths = {name: path.absolute()}
        for label, file in paths.items():
            if not stat.S_ISREG(file.stat().st_mode):
                raise InputError(f"{label} is a pipe or a device, which cannot be read twice. Save the data to a file.")
            file.open("rb").close()
        if sum(map(_size, paths.values())) > MAX_SOURCE_BYTES:
            raise InputError(f"{name} is larger than the limit of {MAX_SOURCE_BYTES // 10**9:,} GB. Give a part of it.")
    except OSError as error:
        raise unreadable(error.filename or name, error) from None
    return paths


def _data_files_in(folder: Path, options: Options) -> list[str]:
    def fail(error: OSError) -> None:
        raise error

    found, entries = [], 0
    for parent, folders, names in os.walk(folder, onerror=fail):
        if SAVED_STATE in names and "dataset_info.json" in names:  # its other files are notes, and the caches of `map`
            names = fnmatch.filter(names, "data-*.arrow") or fnmatch.filter(names, "dataset.arrow")
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        entries += len(folders) + len(names)
        if entries > MAX_FOLDER_ENTRIES:
            raise InputError(f"{folder} holds over {MAX_FOLDER_ENTRIES:,} files. Name a smaller folder, or join them.")
        found += [Path(parent, name).relative_to(folder).as_posix() for name in names]
    chosen = sorted(name for name in found if is_data_file(name) and options.selects(name))
    if not chosen:
        matching = f" that match {options.files}" if options.files else ""
        raise InputError(f"{folder} holds no data files{matching}. Kiln reads {READABLE}.")
    if unread := sorted(
        name for name in found if options.selects(name) and may_be_data(name) and not format_by_name(name)
    ):
        log.warning("%s: left out %d file(s) of other formats, such as %s.", folder, len(unread), unread[0])
    return chosen


def _missing_path(path: Path) -> str:
    try:
        neighbours = [entry.name for entry in path.parent.iterdir()]
    except PermissionError as error:
        return str(unreadable(path, error))
    except (OSError, ValueError):
        neighbours = []
    where = "" if path.is_absolute() else f" in {Path.cwd()}"
    if close := difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75):
        return f"{path} does not exist{where}. Did you mean {path.parent / close[0]}?"
    return f"{path} does not exist{where}. Name a file, a folder, or a Hugging Face dataset as OWNER/NAME."


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError as error:
        raise unreadable(path, error) from None
