"""The request logs under a folder or an object-store prefix that may hold requests since some moment."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from kiln.core.data.formats.detection import has_unknown_format, is_data_file
from kiln.core.data.options import Options, split_options
from kiln.core.disk.text import unreadable
from kiln.core.errors import InputError

S3 = "s3://"
MAX_FILES = 200_000


@dataclass(frozen=True)
class Log:
    name: str
    path: Path  # for an object, a copy that lasts until the next log is asked for
    written_at: float
    size: int


def check_traffic(location: str) -> None:
    location = split_options(location)[0]
    if location.startswith(S3):
        if find_spec("boto3") is None:
            raise InputError(
                'Traffic on S3 needs boto3. Install Kiln with its extra: pip install "gaudi-kiln[stores]".'
            )
        if "@" in location.removeprefix(S3).partition("/")[0]:
            raise InputError("The traffic's address holds a login. Set AWS_ACCESS_KEY_ID and its secret instead.")
    elif "://" in location:
        raise InputError("Traffic comes from a folder or an s3:// prefix. For other stores, set AWS_ENDPOINT_URL.")
    elif not Path(location).expanduser().exists():
        raise InputError(f"The traffic folder {location} does not exist. Create it, or correct its name.")


def find_logs(location: str, since: float, scratch: Path) -> Iterator[Log]:
    """Yield the logs that were written to since `since`."""
    check_traffic(location)
    location, options = split_options(location)
    if location.startswith(S3):
        logs = _objects(location, options, since, scratch)
    else:
        logs = _files(Path(location).expanduser(), options, since)
    for count, log in enumerate(logs):
        if count == MAX_FILES:
            raise InputError(f"{location} has over {MAX_FILES:,} logs in the window. Shorten it, or join them.")
        yield log


def _is_log(name: str) -> bool:
    """Whether a name may be a log's. Logs have all sorts of endings, so the reader decides by content."""
    hidden = any(part.startswith(".") for part in PurePosixPath(name).parts)
    return not hidden and (is_data_file(name) or has_unknown_format(name))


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
    """Yield the logs on S3. The prefix is one object or a folder, so that `logs` leaves out `logs-of-another/`."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, prefix = location.removeprefix(S3).partition("/")
    folder = f"{prefix.rstrip('/')}/" if prefix else ""
    is_matched = False
    try:
        store = boto3.Session().client("s3")
        for page in store.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
            for entry in page.get("Contents", []):
                key, written_at = entry["Key"], entry["LastModified"].timestamp()
                name = PurePosixPath(key).name if key == prefix else key.removeprefix(folder)
                is_wanted = (key == prefix or key.startswith(folder)) and _is_log(name) and options.selects(name)
                is_matched |= is_wanted
                if is_wanted and entry["Size"] and written_at >= since:
                    with tempfile.NamedTemporaryFile(dir=scratch) as copy:
                        with suppress(store.exceptions.NoSuchKey):  # rotated away meanwhile, and so empty here
                            shutil.copyfileobj(store.get_object(Bucket=bucket, Key=key)["Body"], copy)
                        copy.flush()
                        yield Log(name, Path(copy.name), written_at, copy.tell())
    except (BotoCoreError, ClientError) as error:
        raise InputError(
            f"Cannot read {location}: {type(error).__name__}. Check the bucket, AWS_ENDPOINT_URL and the AWS keys."
        ) from None
    if not is_matched:  # an empty prefix cannot be told from a mistyped one
        matching = " that matches" if options.files else ""
        raise InputError(f"{location} holds no log of any age{matching}. Check its name.")
