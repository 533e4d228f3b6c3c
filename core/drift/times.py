"""When a logged record was written, however its time is spelt. A time without a zone counts as UTC."""

import re
import reprlib
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from dateutil import parser

from kiln.core.data.cells import plain_name
from kiln.core.data.chats import RowError

DAY = 86_400
# In order of trust, whatever their letter case and punctuation.
TIME_KEYS = (
    *("timestamp", "ts", "created", "createdat", "datetime", "timestampms", "timestamputc", "asctime", "loggedat"),
    *("receivedat", "startedat", "starttime", "eventtime", "timelocal", "timeiso8601", "date", "time"),
)
WRAPPERS = ("$date", "$numberLong", "seconds", "_seconds")  # MongoDB's, protobuf's and Firestore's
EPOCH_SECONDS = (1e9, 4.1e9)  # 2001 to 2099
SPREADSHEET_DAYS, SPREADSHEET_1970 = (36_526, 73_051), 25_569  # 2000 to 2099
COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# Left out are those that name several zones, such as CST, IST and BST.
ZONE_HOURS = {"UTC": 0, "UT": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
ZONE_HOURS |= {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
REWRITES = (
    (re.compile(r"^\[|\]$"), ""),
    (re.compile(r"\s*(\(.*\)|\[.*)$"), ""),  # a zone's long name after its offset
    (re.compile(r"(?<=/\d{4}):"), " "),  # web servers: 04/Mar/2026:10:00:00
    (re.compile(r"(GMT|UTC)(?=[+-]\d)"), ""),  # dateutil would turn this sign round, as POSIX does
    (re.compile(r"(?<=\s[+-]\d{4})\s+[A-Z]{3,5}$"), ""),
)
YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d)")
CLOCK = re.compile(r"\d\d?:\d\d")
DURATION = re.compile(r"\d+([.,]\d+)?(e-?\d+)? ?([mnuµ]?s|sec|seconds)?")
REMEDY = "Write it as in 2026-03-04T10:00:00Z, or as seconds since 1970."


class TimeError(RowError):
    """A record states a time that cannot be read, so it is neither fresh nor stale."""


class AmbiguousDateError(TimeError):
    """A date may begin with the day or with the month, which only the user can say."""


def time_of(record: Any, date_order: str | None) -> float | None:
    """Seconds since 1970, or None if the record states no time. `date_order` is dmy or mdy."""
    keys = _time_keys(tuple(record)) if isinstance(record, dict) else {}
    stated = {name: text for name, key in keys.items() if (text := _as_text(record[key]))}
    if "date" in stated and CLOCK.match(stated.get("time", "")):
        stated["date"] += " " + stated.pop("time")
    failure = None
    for name, text in stated.items():
        seconds = _from_number(text, may_be_duration=name == "time") or _from_words(text, date_order)
        if seconds and seconds < time.time() + 2 * DAY:
            return seconds
        if not (name == "time" and _is_duration(text)):
            problem = "lies in the future" if seconds else "cannot be read as a date"
            failure = failure or TimeError(f"its '{keys[name]}' {problem}. {REMEDY}", quote=reprlib.repr(text))
    if failure:
        raise failure
    return None


@lru_cache(maxsize=256)
def _time_keys(keys: tuple[Any, ...]) -> dict[str, Any]:
    by_name = {plain_name(key): key for key in keys}
    return {name: by_name[name] for name in TIME_KEYS if name in by_name}


def _as_text(value: Any) -> str:
    while isinstance(value, dict) and (wrapper := next((key for key in WRAPPERS if key in value), None)):
        value = value[wrapper]
    return "" if value is None else " ".join(str(value).split())


def _is_duration(text: str) -> bool:
    """Whether this is a time span. Under `time`, 46085 may be milliseconds or a spreadsheet's date, so is neither."""
    return bool(DURATION.fullmatch(text)) and not _from_number(text, may_be_duration=False)


def _from_number(text: str, *, may_be_duration: bool) -> float | None:
    if text.isdecimal() and text.startswith("20") and len(text) in COMPACT_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(text, COMPACT_FORMATS[len(text)]).replace(tzinfo=UTC).timestamp()
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    if SPREADSHEET_DAYS[0] <= number < SPREADSHEET_DAYS[1] and not may_be_duration:
        return (number - SPREADSHEET_1970) * DAY
    counts = (number / 1000**power for power in range(4))  # seconds, or their thousandths down to nanoseconds
    return next((seconds for seconds in counts if EPOCH_SECONDS[0] <= seconds < EPOCH_SECONDS[1]), None)


def _from_words(text: str, date_order: str | None) -> float | None:
    if DURATION.fullmatch(text) or len(text) > 100:
        return None
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        for pattern, replacement in REWRITES:
            text = pattern.sub(replacement, text)
        if not text[:4].isdecimal():
            text = YEAR_LAST.sub(lambda date: _year_first(date, date_order), text, count=1)
        try:
            # dateutil fills in what is missing, so a date is whole if two fillings agree.
            moment, other = (parser.parse(text, default=datetime(n, n, n), tzinfos=_offset) for n in (1, 3))
            if moment.date() != other.date():
                return None
        except (ValueError, ArithmeticError, KeyError):
            return None
    with suppress(ValueError, OverflowError):
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


def _year_first(date: re.Match[str], order: str | None) -> str:
    first, second, year = int(date[1]), int(date[3]), date[4]
    if not order and (len(year) == 2 or (first != second and max(first, second) <= 12)):
        raise AmbiguousDateError(
            "its date may begin with the day or with the month. Add #dates=dmy or #dates=mdy to the traffic's address.",
            quote=date[0],
        )
    day, month = (first, second) if (order == "dmy" if order else first > 12) else (second, first)
    year = f"20{year}" if len(year) == 2 else year
    # An impossible month must fail, and dateutil would swap it with the day.
    return f"{year}-{month:02}-{day:02}" if month <= 12 else "?"


def _offset(zone: str | None, seconds: int | None) -> int:
    return seconds if seconds is not None else ZONE_HOURS[zone or "UTC"] * 3600
