"""The names and values of a record's columns, however a table or an editor has stored them."""

import ast
import json
import math
import reprlib
import unicodedata
from contextlib import suppress
from typing import Any

from kiln.core.data.chats import RowError

LITERAL_LIMIT_CHARACTERS = 1_000_000  # parsing a Python literal takes up to 250 bytes for each
UNREAD = object()  # stands for a cell of a column that a table's reader has passed over


def plain_name(name: object) -> str:
    """A column's or key's name, whatever its letter case and spacing: `System Prompt` is `systemprompt`."""
    return "".join(filter(str.isalnum, str(name).casefold()))


def parse_nested(value: Any, column: str) -> Any:
    """Parse a cell that holds a list or an object, as JSON or, if pandas wrote it, as a Python literal."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if len(value) <= LITERAL_LIMIT_CHARACTERS:
            return ast.literal_eval(value.strip())
    raise RowError(f"'{column}' is not JSON. Write it as JSON.", quote=reprlib.repr(value))


def nested_or_text(value: Any) -> Any:
    """The list or object in a cell that may also hold plain text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RowError):
            return parse_nested(value, "")
    return value


def tidy(text: str) -> str:
    """Normalize line endings, outer spaces and accents. Editors change those, and tokens must not."""
    text = unicodedata.normalize("NFC", text.replace("\ufeff", ""))
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).strip()


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value in ([], {}) or (isinstance(value, float) and math.isnan(value))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def objects_in(value: Any) -> list[dict[str, Any]]:
    return [item for item in as_list(value) if isinstance(item, dict)]


def as_object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def without_nulls(value: Any) -> Any:
    """Drop null values: a table gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(inner) for inner in value] if isinstance(value, list) else value
