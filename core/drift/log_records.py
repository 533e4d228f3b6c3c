"""The records of one log. JSON Lines is read a line at a time, so that a bad line or a banner costs only itself."""

import json
import re
from collections.abc import Generator
from itertools import islice
from typing import Any

from kiln.core.data.formats.delimited import starts_with_header
from kiln.core.data.formats.detection import format_by_name, read_records
from kiln.core.data.formats.files import DataFile
from kiln.core.data.rows import holds_content
from kiln.core.disk.text import DAMAGE
from kiln.core.errors import InputError

PREVIEW_LINES = 1000
PREVIEW_CHARACTERS = 1 << 20
OPENS_DOCUMENT = re.compile(r'\s*(\{\s*$|\[\s*($|[\[{"]))')  # as `[INFO] start` does not
OPENS_OBJECT = re.compile(r'\{\s*"[^"]')


def read_log_records(file: DataFile) -> Generator[tuple[str, Any], None, bool]:
    """Yields places and records, and returns whether the last line is still being written."""
    if not _is_json_lines(file):
        yield from read_records(file)
        return False
    for number, line in enumerate(file.lines(), 1):
        if line.isspace():
            continue
        if (record := _parse(line)) is not None:
            yield file.line(number), record
        elif line.endswith("\n"):
            cause = f"{file.line(number)}: not a JSON record. Log each request as JSON, on a line of its own."
            file.lose(InputError(cause, quote=line[:80].rstrip()), records=1)
        else:
            return True
    return False


def _is_json_lines(file: DataFile) -> bool:
    named = format_by_name(file.name)
    head = [] if named in ("parquet", "pickle") else _first_lines(file)
    if not head or OPENS_DOCUMENT.match(head[0]):
        return False
    objects = [record for record in map(_parse, head) if isinstance(record, dict)]
    if any(holds_content(key, file.column) for record in objects for key in record):
        return True
    if named in ("delimited", "markdown") or (not objects and starts_with_header(head[0], file.column)):
        return False
    if objects and len(head) == 1:  # it may wrap all the rows
        return False
    return 2 * sum(bool(OPENS_OBJECT.search(line)) for line in head) > len(head)


def _first_lines(file: DataFile) -> list[str]:
    head, size = [], 0
    for line in islice(filter(str.strip, file.for_preview().lines()), PREVIEW_LINES):
        head.append(line)
        if (size := size + len(line)) > PREVIEW_CHARACTERS and len(head) > 1:
            break
    return head


def _parse(line: str) -> Any:
    """None for what is not JSON. After a crash, a whole record may follow the remains of one on the same line."""
    try:
        return json.loads(line.rpartition(DAMAGE)[2].rstrip().removesuffix(","))
    except (ValueError, RecursionError):
        return None
