"""What a record holds, whatever file it came from: a text, or a chat."""

import math
import re
import reprlib
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from kiln.core.data.chats import Chat, RowError, is_turn, parse_nested, plain_name, read_chat

Row = str | Chat

CHAT_COLUMNS = ("messages", "conversations", "conversation")
CONTENT_COLUMNS = (*CHAT_COLUMNS, "question", "text", "prompt")
OPENING_COLUMNS = ("question", "prompt")  # beside a chat they repeat its first turn, as in UltraChat
REQUEST_COLUMNS = ("body", "request", "requestbody")  # where logs and batch files keep the request
SIDE_COLUMNS = ("systemprompt", "system", "tools", "chattemplatekwargs")
CHAT_START = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)
KNOWN_COLUMNS = frozenset(CONTENT_COLUMNS + REQUEST_COLUMNS + SIDE_COLUMNS)


def holds_content(name: object, column: str | None) -> bool:
    """Whether a column of this name is enough to read a row from."""
    return plain_name(name) in ((plain_name(column),) if column else CONTENT_COLUMNS + REQUEST_COLUMNS)


def is_needed(name: object, column: str | None) -> bool:
    return holds_content(name, column) or plain_name(name) in SIDE_COLUMNS


def no_content_column(names: Iterable[object], column: str | None, advice: str = "") -> RowError:
    """The error for a record without text.

    The names are quoted, since in a file without a header they are the first row.
    """
    found = ", ".join(repr(str(name)[:40]) for name in list(names)[:12]) or "none"
    wanted = repr(column) if column else "text, messages, conversations, question or prompt"
    return RowError(
        f"no column named {wanted}. Name the one to read by adding #column=NAME to the source.{advice}",
        quote=f"found: {found}",
    )


def read_rows(record: Any, column: str | None = None) -> list[Row]:
    """A record's rows. No row for an empty record, and several for a batch of prompts."""
    if not isinstance(record, dict):
        return _read_value(record, "the row", {})
    keys = _keys_by_plain_name(tuple(record), column)
    fields = {name: record[key] for name, key in keys.items() if not is_empty(record[key])}
    wanted = (_plain_column(column),) if column else CONTENT_COLUMNS
    filled = [name for name in wanted if name in fields]
    if filled and filled[0] in CHAT_COLUMNS:
        filled = [name for name in filled if name not in OPENING_COLUMNS]
    if len(filled) > 1:
        first, second = (keys[name] for name in filled[:2])
        raise RowError(
            f"both '{first}' and '{second}' hold content. Choose one by adding #column={first} to the source."
        )
    if filled:
        return _read_column(filled[0], keys[filled[0]], fields)
    for name in REQUEST_COLUMNS:
        request = fields.get(name)
        if isinstance(request, str) and request.lstrip().startswith("{"):
            request = parse_nested(request, keys[name])
        if isinstance(request, dict):
            return read_rows(request, column)
    if any(name in keys for name in wanted) or all(map(is_empty, record.values())):
        return []
    if not column and any(name in keys and name not in fields for name in REQUEST_COLUMNS):
        return []
    raise no_content_column(record, column)


def _read_column(name: str, key: str, fields: dict[str, Any]) -> list[Row]:
    value = fields[name]
    if name in CHAT_COLUMNS:
        return _read_turns(parse_nested(value, key) or [], fields)
    if turns := _turns_in_cell(value, key):
        return _read_turns(turns, fields)
    if isinstance(value, str) and (name == "question" or _system_prompt(fields)):
        return _read_turns([{"role": "user", "content": tidy(value)}], fields)
    return _read_value(value, f"'{key}'", fields)


def _turns_in_cell(value: Any, key: str) -> list[Any] | None:
    """The messages in a table's cell, if it holds a chat as text."""
    if isinstance(value, str) and CHAT_START.match(value):
        with suppress(RowError):
            turns = parse_nested(value, key)
            return turns if isinstance(turns, list) and all(map(is_turn, turns)) else None
    return None


def _read_value(value: Any, label: str, fields: dict[str, Any]) -> list[Row]:
    if is_empty(value):
        return []
    if isinstance(value, str):
        return [tidy(value)]
    if isinstance(value, list) and is_turn(value[0]):
        return _read_turns(value, fields)
    if isinstance(value, list) and all(isinstance(text, str) for text in value):
        return [tidy(text) for text in value if text.strip()]
    advice = "Make it a string, or remove the row."
    if isinstance(value, dict):
        advice = "If pandas wrote the file, use to_json(orient='records')."
    elif isinstance(value, list) and isinstance(value[0], int):
        advice = "Token ids depend on the tokenizer: give the text instead."
    raise RowError(f"{label} holds neither text nor messages. {advice}", quote=reprlib.repr(value))


def _read_turns(turns: Any, fields: dict[str, Any]) -> list[Row]:
    chat = read_chat(turns, fields.get("tools"), fields.get("chattemplatekwargs"))
    if chat is None:
        return []
    if (system := _system_prompt(fields)) and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": system})
    return [chat]


def _system_prompt(fields: dict[str, Any]) -> str:
    system = fields.get("systemprompt", fields.get("system", ""))
    if not isinstance(system, str):
        raise RowError("the system prompt is not text. Make it a string.", quote=reprlib.repr(system))
    return tidy(system)


def tidy(text: str) -> str:
    """Normalize line endings, outer spaces and accents. Editors change those, and tokens must not."""
    text = unicodedata.normalize("NFC", text.replace("\ufeff", ""))
    return (text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text).strip()


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))


_plain_column = lru_cache(maxsize=8)(plain_name)


@lru_cache(maxsize=256)
def _keys_by_plain_name(keys: tuple[str, ...], column: str | None) -> dict[str, str]:
    """The keys that matter. Cached, since millions of rows share a few sets of keys."""
    found: dict[str, str] = {}
    for key in keys:
        name = plain_name(key)
        if column and name == plain_name(column) and column in keys and key != column:
            continue
        if name in KNOWN_COLUMNS or holds_content(key, column):
            if name in found:
                raise RowError(f"'{found[name]}' and '{key}' name the same column. Rename one.")
            found[name] = key
    return found
