"""Fresh requests from logs that nobody has tidied. The text is private, so no message here quotes any."""

import heapq
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from kiln.core.calibration.datasets.chats import RowError
from kiln.core.calibration.datasets.formats.detection import read_records
from kiln.core.calibration.datasets.formats.files import DataFile
from kiln.core.calibration.datasets.options import split_options
from kiln.core.calibration.datasets.rows import Row, read_rows
from kiln.core.drift.logs import Log, find_logs
from kiln.core.errors import InputError
from kiln.core.files import atomic_file, fingerprint
from kiln.core.progress import Progress, no_progress

TIME_KEYS = ("timestamp", "@timestamp", "time", "ts", "created", "created_at")
HELD_OUT_ONE_IN = 4
NOTES_KEPT = 10
TELLING_COUNT = 16  # so many unreadable records, and no other, are a format that Kiln does not know
_UNREADABLE = object()


@dataclass
class Traffic:
    """A request's hash decides its side, so one that is held out today was never calibrated on."""

    calibration: list[Row] = field(default_factory=list)
    held_out: list[Row] = field(default_factory=list)
    files: int = 0
    requests: int = 0  # within the window, repeats included
    unreadable: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[Row]:
        return self.calibration + self.held_out


def read_traffic(
    location: str,
    window_hours: float,
    most: int,
    scratch: Path,
    progress: Progress = no_progress,
) -> Traffic:
    """At most `most` different requests on each side: those of the lowest hashes, which is a fair and steady sample."""
    traffic, since = Traffic(), time.time() - 3600 * window_hours
    sides: tuple[dict[str, Row], dict[str, Row]] = {}, {}
    column = split_options(location)[1].column
    for log in find_logs(location, since, scratch):
        progress(0, 0, f"reading logs: {traffic.requests:,} requests so far")
        traffic.files += 1
        for row in _fresh_rows(log, since, column, traffic):
            traffic.requests += 1
            digest = fingerprint(_as_record(row))
            side = sides[int(digest[-8:], 16) % HELD_OUT_ONE_IN == 0]
            side[digest] = row
            for surplus in heapq.nlargest(most, side) if len(side) == 2 * most else ():
                del side[surplus]
    if not traffic.requests and traffic.unreadable >= TELLING_COUNT:
        raise InputError(
            f"No request could be read in any of the {traffic.unreadable:,} records of the traffic. "
            "If they are requests, name the field that holds the text, as in LOGS#column=input."
        )
    traffic.calibration, traffic.held_out = ([side[digest] for digest in sorted(side)[:most]] for side in sides)
    if len(traffic.notes) > NOTES_KEPT:
        traffic.notes[NOTES_KEPT:] = [f"There are {len(traffic.notes) - NOTES_KEPT} more such notes."]
    return traffic


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text("".join(json.dumps(_as_record(row)) + "\n" for row in rows), encoding="ascii")


def _as_record(row: Row) -> dict[str, Any]:
    if isinstance(row, str):
        return {"text": row}
    record = {"messages": row.messages, "tools": row.tools, "chat_template_kwargs": row.template_options}
    return json.loads(json.dumps(record, default=str))


def _fresh_rows(log: Log, since: float, column: str | None, traffic: Traffic) -> Iterator[Row]:
    file, before = DataFile(log.path, log.name, column, every_column=True), traffic.unreadable
    try:
        for record in _records(file, traffic):
            try:
                if record is _UNREADABLE:
                    traffic.unreadable += 1
                elif (_time_of(record) or log.written_at) >= since:
                    yield from read_rows(record, column)
            except (RowError, RecursionError):
                traffic.unreadable += 1
    except InputError:
        traffic.notes.append(f"{log.name} could not be read to its end: it is still being written, damaged, or no log.")
    if skipped := traffic.unreadable - before:
        traffic.notes.append(f"{log.name} has {skipped} record(s) in which no request could be read.")


def _records(file: DataFile, traffic: Traffic) -> Iterator[Any]:
    """JSON Lines a line at a time, so that one bad line costs only itself. Anything else as a data file."""
    if not _is_json_lines(file):
        yield from (record for _, record in read_records(file))
        return
    pending = False  # an unreadable line, which is no fault if it is the last
    for line in filter(str.strip, file.lines()):
        if pending:
            yield _UNREADABLE
        record = _parse(line)
        if not (pending := record is _UNREADABLE):
            yield record
    if pending:
        traffic.notes.append(f"{file.name} is still being written; its unfinished last line was left out.")


def _is_json_lines(file: DataFile) -> bool:
    """Rotation may have cut the first line. In an array or a document, whole records do not begin their lines."""
    try:
        head = [line for _, line in zip(range(3), filter(str.strip, file.lines()), strict=False)]
    except InputError:
        return False
    if not head or head[0].strip() == "{" or head[0].lstrip().startswith("["):
        return False
    return any(isinstance(_parse(line), dict) for line in head) or (len(head) == 1 and head[0].startswith('{"'))


def _parse(line: str) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))
    except (ValueError, RecursionError):
        return _UNREADABLE


def _time_of(record: Any) -> float | None:
    """Seconds since 1970. A time without a zone counts as UTC."""
    fields = {str(key).strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    for value in (fields[key] for key in TIME_KEYS if key in fields):
        try:
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            try:
                moment = value if isinstance(value, datetime) else datetime.fromisoformat(str(value).strip())
            except ValueError:
                continue
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        # Seconds, or their thousandths down to nanoseconds. A smaller number is a duration.
        if seconds := [number / 1000**power for power in range(4) if 1e9 <= number / 1000**power < 1e11]:
            return seconds[0]
    return None
