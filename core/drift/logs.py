"""The request logs under a folder or an object-store prefix that may hold requests since some moment."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import TypeVar

from kiln.core.data.formats.readers import may_be_data
from kiln.core.data.options import Options, split_options
from kiln.core.disk.files import unreadable
from kiln.core.disk.s3 import S3, check_address, open_prefix
from kiln.core.errors import InputError

MAX_FILES = 200_000

Item = TypeVar("Item")


@dataclass(frozen=True)
class Log:
    name: str
    path: Path  # for an object, a copy that lasts until the next log is asked for
    written_at: float
    size: int


def check_traffic(location: str) -> None:
    location = split_options(location)[0]
    if location.startswith(S3):
        check_address(location)
    elif "://" in location:
        raise InputError("Traffic comes from a folder or an s3:// prefix. For other stores, set AWS_ENDPOINT_URL.")
    elif not Path(location).expanduser().exists():
        raise InputError(f"The traffic folder {location} does not exist. Create it, or correct its name.")


def find_logs(location: str, since: float, scratch: Path) -> Iterator[Log]:
    """The logs that were written to since `since`."""
    check_traffic(location)
    location, options = split_options(location)
    if location.startswith(S3):
        return _objects(location, options, since, scratch)
    return iter(_counted(_files(Path(location).expanduser(), options, since), location))


def _counted(logs: Iterable[Item], location: str) -> list[Item]:
    """All are listed before any is read, so that too many are refused at once."""
    if len(listed := list(islice(logs, MAX_FILES + 1))) > MAX_FILES:
        raise InputError(f"{location} has over {MAX_FILES:,} logs in the window. Shorten it, or join them.")
    return listed


def _is_log(name: str) -> bool:
    """Whether a name may be a log's. Logs have all sorts of endings, so the reader decides by content."""
    hidden = any(part.startswith(".") for part in PurePosixPath(name).parts)
    return not hidden and may_be_data(name)


def _files(root: Path, options: Options, since: float) -> Iterator[Log]:
    paths = {path.relative_to(root).as_posix(): path for path in _walk(root)} if root.is_dir() else {root.name: root}
    names = [name for name in paths if _is_log(name) or not root.is_dir()]
    if names and not any(map(options.selects, names)):
        raise InputError(f"None of the {len(names):,} logs in {root} matches {options.files}. Correct the pattern.")
    for name in filter(options.selects, names):
        try:
            status = paths[name].stat()
        except FileNotFoundError:  # rotated away meanwhile
            continue
        except OSError as error:
            raise unreadable(paths[name], error) from None
        if stat.S_ISREG(status.st_mode) and status.st_mtime >= since:
            yield Log(name, paths[name], status.st_mtime, status.st_size)


def _walk(root: Path) -> list[Path]:
    """Every file under `root`. A folder that cannot be listed is an error, since it may hold all the traffic."""

    def fail(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError):
            raise unreadable(error.filename, error) from None

    paths, seen = [], {root.resolve()}
    for parent, folders, names in os.walk(root, onerror=fail, followlinks=True):
        places = {Path(parent, name).resolve(): name for name in folders if name[0] != "." and name != "lost+found"}
        folders[:] = [name for place, name in places.items() if place not in seen]
        seen.update(places)
        paths += [Path(parent, name) for name in names]
    return sorted(paths)


def _objects(location: str, options: Options, since: float, scratch: Path) -> Iterator[Log]:
    with open_prefix(location) as prefix:
        logs = (one for one in prefix.objects() if _is_log(one.name) and options.selects(one.name))
        if (first := next(logs, None)) is None:  # an empty prefix cannot be told from a mistyped one
            matching = " that matches" if options.files else ""
            raise InputError(f"{location} holds no log of any age{matching}. Check its name.")
        for one in _counted((one for one in chain([first], logs) if one.size and one.written_at >= since), location):
            with tempfile.NamedTemporaryFile(dir=scratch) as copy:
                with suppress(prefix.client.exceptions.NoSuchKey):  # rotated away meanwhile, and so empty here
                    shutil.copyfileobj(prefix.client.get_object(Bucket=prefix.bucket, Key=one.key)["Body"], copy)
                copy.flush()
                yield Log(one.name, Path(copy.name), one.written_at, copy.tell())
