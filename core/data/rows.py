"""What a record holds, whatever file it came from: find the request in it, its shape, and the reply."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from kiln.core.data.apis.replies import read_reply
from kiln.core.data.calls import MARK_COLUMNS, SAMPLING_FIELDS, api_of, is_other_call, is_request
from kiln.core.data.cells import is_empty, nested_or_text, parse_nested, plain_name, tidy
from kiln.core.data.chats import Chat, Prompt, Row, RowError
from kiln.core.data.fields import Fields
from kiln.core.data.shapes import ANSWER_COLUMNS, OTHER_COLUMN, REDACTED, SHAPES, SIDE_COLUMNS, read_value

# Where logs and batch files keep the request. Langfuse's `input` may be one too.
ENVELOPES = ("proxyserverrequest", "body", "request", "requestbody")
REPLY_COLUMNS = ("responsebody", *ANSWER_COLUMNS)
REQUEST_SIGNS = ("messages", "model", "kwargs", "body")
RIVALS = ("question", "text", "prompt")  # none of these implies the others
FAILED = ("4", "5", "fail", "error")  # how the status of a call without a reply begins
MOST_NAMED = 12
_plain_column = lru_cache(maxsize=8)(plain_name)


@dataclass
class Leftovers:
    """What was passed over while a source was read."""

    other_calls: int = 0
    columns: set[str] = field(default_factory=set)  # that held text


def holds_content(name: object, column: str | None) -> bool:
    """Whether a column of this name may be enough to read a row from."""
    return plain_name(name) in ((plain_name(column),) if column else (*SHAPES, *ENVELOPES))


def is_needed(name: object, column: str | None) -> bool:
    beside = (*SIDE_COLUMNS, *MARK_COLUMNS, *REPLY_COLUMNS, "input", "traceid", "statuscode", *SAMPLING_FIELDS)
    return holds_content(name, column) or plain_name(name) in beside


def no_content_column(names: Iterable[object], column: str | None, advice: str = "") -> RowError:
    """The error for a record without text.

    The names are quoted, since in a file without a header they are the first row.
    """
    found = ", ".join(repr(str(name)[:40]) for name in list(names)[:MOST_NAMED]) or "none"
    wanted = repr(column) if column else "text, messages, conversations, question, prompt or instruction"
    return RowError(
        f"no column named {wanted}. Name the one to read by adding #column=NAME to the source.{advice}",
        quote=f"found: {found}",
    )


def read_rows(record: Any, column: str | None = None, leftovers: Leftovers | None = None) -> list[Row]:
    """A record's rows. None for an empty record or another call, and several for a batch of prompts."""
    if not isinstance(record, dict):
        return [] if is_empty(record) else read_value(record, Fields({}, column))
    leftovers, fields = leftovers or Leftovers(), Fields(record, column)
    if (rows := _find_rows(fields, leftovers)) is None:
        if api_of(fields) and not column:  # such as a health check
            leftovers.other_calls += 1
        elif fields.filled and not any(holds_content(name, column) for name in fields.keys.keys() - fields.filled):
            raise no_content_column(record, column)
        return []
    if len(rows) == 1 and not column:
        rows = [_with_reply(rows[0], fields)]
    if rows and len(leftovers.columns) < MOST_NAMED:
        leftovers.columns.update(fields.unread())
    return rows


def _find_rows(fields: Fields, leftovers: Leftovers) -> list[Row] | None:
    """None if it has no content."""
    if is_other_call(fields):
        leftovers.other_calls += 1
        return []
    named = _plain_column(fields.column) if fields.column else None
    content = _content_column(fields, named)
    for name in (named,) if content and named else (*ENVELOPES, "input", "kwargs"):
        if name in fields.filled and isinstance(request := nested_or_text(fields.peek(name)), dict):
            inner = Fields(request, None if name == named else fields.column, fields)
            # A text may be JSON too, which is a request only if it looks like one.
            is_text = name == content and isinstance(fields.peek(name), str) and inner.filled.isdisjoint(REQUEST_SIGNS)
            if not is_text and (rows := _find_rows(inner, leftovers)) is not None:
                fields.taken |= {name, "messages"}  # LiteLLM repeats them
                return rows
    if content:
        return SHAPES.get(content, OTHER_COLUMN)(fields.take(content), fields)
    for name in ENVELOPES:
        if str(fields.peek(name)).lstrip().startswith("{"):
            parse_nested(fields.peek(name), fields.keys[name])  # says what is wrong with it
    return None


def _content_column(fields: Fields, named: str | None) -> str | None:
    if named:
        return named if named in fields.filled else None
    filled = [name for name in SHAPES if name in fields.filled and (name, fields.peek(name)) != ("messages", "{}")]
    if "input" in filled and "messages" not in filled and is_request(fields) and "instruction" not in filled:
        return "input"  # in the Responses API, `text`, `prompt` and `conversation` are settings
    if len(filled) > 1 and filled[0] in RIVALS and filled[1] in RIVALS:
        first, second = (fields.keys[name] for name in filled[:2])
        raise RowError(
            f"both '{first}' and '{second}' hold content. Choose one by adding #column={first} to the source."
        )
    # A lone text under `input` may be a question, a document or a search phrase.
    if filled == ["input"] and isinstance(nested_or_text(fields.peek("input")), str):
        return "input" if fields.keys.keys() & {"output", "instructions"} else None
    return next(iter(filled), None)


def _with_reply(row: Row, fields: Fields) -> Row:
    if isinstance(row, str) or (isinstance(row, Chat) and (row.is_finished or row.reply)):
        return row
    if any(str(fields.peek(name)).startswith(FAILED) for name in ("status", "statuscode")):
        fields.take(*REPLY_COLUMNS)
        return row
    for name in (name for name in REPLY_COLUMNS if name in fields.filled):
        with suppress(RowError):  # the request is of use without it, and the column is named as left out
            cell = str(cell) if type(cell := fields.peek(name)) in (int, float) else cell
            if cell == REDACTED:
                fields.take(name)
                return row
            if reply := read_reply(tidy(cell) if isinstance(cell, str) and isinstance(row, Chat) else cell):
                fields.take(name)
                return replace(row, reply=reply["content"]) if isinstance(row, Prompt) else replace(row, reply=reply)
    return row
