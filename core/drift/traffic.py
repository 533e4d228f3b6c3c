"""Fresh requests from logs that nobody has tidied. Their text is private, so only an error's `quote` holds any."""

import heapq
import json
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kiln.core.data.chats import Chat, Row, RowError, identity
from kiln.core.data.formats.files import DataFile
from kiln.core.data.formats.readers import read_records
from kiln.core.data.options import Options, split_options
from kiln.core.data.rows import Leftovers, read_rows
from kiln.core.data.shapes import as_record
from kiln.core.disk.files import atomic_file, fingerprint
from kiln.core.disk.text import DAMAGE
from kiln.core.drift.logs import Log, find_logs
from kiln.core.drift.times import AmbiguousDateError, TimeError, time_of
from kiln.core.errors import InputError
from kiln.core.progress import Progress, no_progress
from kiln.core.recipe import Schedule

HELD_OUT_ONE_IN = 4
NOTES_KEPT = 10
TELLING_COUNT = 16  # so many unreadable times in one log are a spelling that Kiln does not know, and not damage


@dataclass
class Traffic:
    """The requests of a window. Their hashes decide their side, so one that is held out was never calibrated on."""

    calibration: list[Row] = field(default_factory=list)
    held_out: list[Row] = field(default_factory=list)
    files: int = 0
    requests: int = 0  # within the window, repeats included
    unreadable: int = 0
    other_calls: int = 0  # such as embeddings
    notes: list[str] = field(default_factory=list)
    longest: Row | None = None  # in bytes, of the whole window, which a sample would seldom hold

    @property
    def rows(self) -> list[Row]:
        return self.calibration + self.held_out


@dataclass
class _Reading:
    """How far one log could be read."""

    log: Log
    understood: int = 0  # records, of any age
    unreadable: int = 0
    unreadable_times: int = 0
    cut: bool = False
    unfinished: bool = False
    cause: InputError | None = None  # of the first loss
    leftovers: Leftovers = field(default_factory=Leftovers)

    def lose(self, cause: InputError, records: int | None) -> None:
        self.unfinished |= records == 0
        self.cause = self.cause or (None if records == 0 else cause)
        self.unreadable += records or 0
        self.cut |= records is None

    def notes(self) -> list[str]:
        notes = {
            "could not be read to its end.": self.cut,
            f"has {self.unreadable} record(s) in which no request could be read.": self.unreadable,
            "is still being written; its unfinished last line was left out.": self.unfinished,
            f"has {len(self.leftovers.columns)} column(s) with text that were left out.": self.leftovers.columns,
        }
        return [f"{self.log.name} {note}" for note, applies in notes.items() if applies]


def read_traffic(
    location: str,
    window_hours: float,
    most: int,
    scratch: Path,
    progress: Progress = no_progress,
    *,
    least: int = Schedule().min_requests,
) -> Traffic:
    """Sample at most `most` different requests for each side: those of the lowest hashes, which is fair and steady.

    Fewer than `least` count as no traffic, so that is an error if what could not be read may have held the rest.
    """
    traffic, since = Traffic(), time.time() - 3600 * window_hours
    sides: tuple[dict[str, Row], dict[str, Row]] = {}, {}
    options, readings, most_bytes = split_options(location)[1], [], 0
    for log in find_logs(location, since, scratch):
        progress(0, 0, f"reading logs: {traffic.requests:,} requests so far")
        readings.append(reading := _Reading(log))
        for digest, row in _fresh_rows(reading, since, options):
            traffic.requests += 1
            side = sides[int(digest[-8:], 16) % HELD_OUT_ONE_IN == 0]
            side[digest] = row
            if (size := len(str(row).encode(errors="replace"))) > most_bytes:
                traffic.longest, most_bytes = row, size
            for surplus in heapq.nlargest(most, side) if len(side) == 2 * most else ():
                del side[surplus]
    _check_losses(readings, missing=least - sum(map(len, sides)))
    traffic.calibration, traffic.held_out = ([side[digest] for digest in sorted(side)[:most]] for side in sides)
    traffic.files, traffic.unreadable = len(readings), sum(reading.unreadable for reading in readings)
    traffic.other_calls = sum(reading.leftovers.other_calls for reading in readings)
    traffic.notes = [note for reading in readings for note in reading.notes()]
    if len(traffic.notes) > NOTES_KEPT:
        traffic.notes[NOTES_KEPT:] = [f"There are {len(traffic.notes) - NOTES_KEPT} more such notes."]
    return traffic


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text("".join(json.dumps(as_record(row)) + "\n" for row in rows), encoding="ascii")


def _hashed_form(row: Row) -> dict[str, Any]:
    """Without its reply, so that a request stays on its side whatever was answered."""
    if not isinstance(asked := identity(row), Chat):
        return {"text": asked}
    record = {"messages": asked.messages, "tools": asked.tools, "chat_template_kwargs": asked.template_options}
    return json.loads(json.dumps(record, default=str))


def _fresh_rows(reading: _Reading, since: float, options: Options) -> Iterator[tuple[str, Row]]:
    """Yield the hash and the row of each request in a log that is newer than `since`."""
    for place, record in _records(reading, options):
        try:
            written_at = time_of(record, options.dates) or reading.log.written_at
            rows = read_rows(record, options.column, reading.leftovers) if written_at >= since else []
            copies = [_hashed_form(row) for row in rows]
            if DAMAGE in json.dumps([*map(as_record, rows)], ensure_ascii=False):
                raise RowError("it holds bytes that are not text. Remove it.")
        except RowError as error:
            reading.unreadable_times += isinstance(error, TimeError)
            if isinstance(error, AmbiguousDateError) or reading.unreadable_times == TELLING_COUNT:
                raise error.at(place) from None
            reading.lose(error.at(place), 1)
        except (RecursionError, TypeError):
            reading.lose(InputError(f"{place}: nested too deeply, or not in JSON's terms. Remove it."), 1)
        else:
            reading.understood += 1
            yield from zip(map(fingerprint, copies), rows, strict=True)


def _records(reading: _Reading, options: Options) -> Iterator[tuple[str, Any]]:
    log = reading.log
    file = DataFile(log.path, log.name, options.column, options.rows, every_column=True, on_loss=reading.lose)
    try:
        yield from read_records(file)
    except InputError as error:
        reading.lose(error, None)


def _check_losses(readings: list[_Reading], missing: int) -> None:
    """Refuse traffic of which too much is unreadable.

    `missing` is how many more requests it would take to count as traffic.
    """
    damaged = [reading for reading in readings if reading.cause]
    unread = [reading for reading in damaged if not reading.understood]
    if sum(reading.log.size for reading in unread) > sum(
        reading.log.size for reading in readings if reading.understood
    ):
        problem, worst = "Most of the traffic cannot be read", max(unread, key=lambda reading: reading.log.size)
    elif missing > 0 and sum(missing if reading.cut else reading.unreadable for reading in damaged) >= missing:
        problem = "Too few requests can be read to go by, and the traffic may hold more"
        worst = max(damaged, key=lambda reading: (reading.cut, reading.unreadable))
    else:
        return
    assert worst.cause
    raise InputError(
        f"{problem}. {worst.cause} If that file is no log of requests, name those that are, as in LOGS#files=chat-*.",
        quote=worst.cause.quote,
    )
