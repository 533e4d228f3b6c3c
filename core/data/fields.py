"""A record's columns under their plain names, with a note of those that have been read."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from kiln.core.data.cells import UNREAD, is_empty, plain_name
from kiln.core.data.chats import RowError

# Columns that describe a row or a call, and hold none of its text.
BOOKKEEPING = re.compile(
    r"(.* )?(id|uuid|time|timestamp|date(time)?|url|type|model|status|tokens|hash|key|format)"
    r"|ts|(created|updated)( at)?|method|path|endpoint|route|metadata|stop|tool choice|stream options|usage|headers"
    r"|unnamed \d+|index( level \d+)?|"
)
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\d+|[^\W\d_]+")
NUMBER = re.compile(r"[\d\s.,:+-]*|true|false|null|\{\}|\[\]", re.IGNORECASE)


class Fields:
    def __init__(self, record: dict[Any, Any], column: str | None, outer: "Fields | None" = None) -> None:
        """`outer` is the record that holds this one as its request."""
        self.record, self.column, self.outer = record, column, outer
        self.keys, self._twins = _keys_by_name(tuple(record), column)
        self.filled = {name for name, key in self.keys.items() if not is_empty(record[key])}
        self.taken: set[str] = set()

    def peek(self, name: str) -> Any:
        """None if it is missing or empty."""
        value = self.record[self.keys[name]] if name in self.filled else None
        return None if value is UNREAD else value

    def take(self, *names: str) -> Any:
        """The first of these that is filled."""
        for name in names:
            if name in self.filled:
                if name in self._twins:
                    raise RowError(f"'{self._twins[name]}' and '{self.keys[name]}' name the same column. Rename one.")
                self.taken.add(name)
                return self.peek(name)
        return None

    def body(self, keys: Iterable[str]) -> dict[str, Any]:
        """These fields of a request, under the API's own names."""
        return {key: self.take(name) for key in keys if (name := key.replace("_", "")) in self.filled}

    def unread(self) -> list[str]:
        """The columns that hold text which has not been taken."""
        is_handle = " " not in str(self.peek("user"))  # the API's field names a user, and a dataset's holds a turn
        keys = (self.keys[name] for name in self.filled - self.taken if not (name == "user" and is_handle))
        return [str(key) for key in keys if not _is_bookkeeping(key) and _holds_text(self.record[key])]


def _holds_text(value: Any) -> bool:
    return not NUMBER.fullmatch(value) if isinstance(value, str) else value is UNREAD or isinstance(value, list | dict)


@lru_cache(maxsize=1024)
def _is_bookkeeping(key: Any) -> bool:
    return bool(BOOKKEEPING.fullmatch(" ".join(WORD.findall(str(key))).lower()))


@lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[Any, ...], column: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Also the keys that another of the same name hides. Cached, since millions of rows share a few sets of keys."""
    found, twins = dict[str, Any](), dict[str, Any]()
    for key in keys:
        name = plain_name(key)
        if column and name == plain_name(column) and column in keys and key != column:
            continue
        twins |= {name: found[name]} if name in found else {}
        found[name] = key
    return found, twins
