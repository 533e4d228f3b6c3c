"""JSON Lines, read by `json`, and JSON documents, streamed by `ijson`."""

import json
import re
from typing import Any

import ijson

from kiln.core.data.chats import RowError
from kiln.core.data.formats.files import ROW_LIMIT_CHARACTERS, DataFile, Records
from kiln.core.data.rows import holds_content
from kiln.core.disk.text import DAMAGE
from kiln.core.errors import InputError

DOCUMENT = re.compile(r'\s*(\[\s*[\[\]{"]|\{([^\n]*[\[{]|[^\n]*[^}\s],)?[ \t]*\n)')  # an array, or a value over lines
MESSAGES = re.compile(r'\s*\[\s*\{(?=[^{}]*"(role|from)")(?=[^{}]*"(content|value)")')  # such an array is one row
NAN = re.compile(r'(?<=\w":) ?(NaN|-?Infinity)')  # as Python writes an empty cell. ijson refuses it


def read_json(file: DataFile) -> Records:
    head = "".join(file.preview())
    is_array = head.lstrip().startswith("[") and bool(file.column or not MESSAGES.match(head))
    records = _read_document(file, "item" * is_array) if DOCUMENT.match(head) else _read_lines(file)
    for number, (place, value) in enumerate(records):
        rows = _rows_within(value, file) if number == 0 and not is_array else None
        yield from ((f"{file.name}, item {n}", row) for n, row in enumerate(rows, 1)) if rows else [(place, value)]


def _read_lines(file: DataFile) -> Records:
    parse = json.JSONDecoder(object_pairs_hook=_unique_keys).decode
    for number, line in enumerate(file.lines(), 1):
        if line.isspace():
            continue
        try:  # after a crash, a whole record may follow the remains of one
            yield file.line(number), parse(line.rpartition(DAMAGE)[2].rstrip().removesuffix(","))
        except (ValueError, RecursionError, RowError) as error:
            file.lose(_invalid(file, number, error, line), records=int(line.endswith("\n")))


def _read_document(file: DataFile, prefix: str) -> Records:
    values, number, size = ijson.sendable_list(), 1, 0
    parser = ijson.items_coro(values, prefix, multiple_values=True)
    try:
        for piece in file.pieces():
            parser.send(NAN.sub("null", piece).encode(errors="replace") or b" ")
            if (size := 0 if values else size + len(piece)) > ROW_LIMIT_CHARACTERS:
                raise file.too_long(number)
            yield from ((file.line(number), json.loads(json.dumps(value, default=float))) for value in values)
            values.clear()
            number += piece.endswith("\n")
        parser.close()
    except (ijson.JSONError, ValueError) as error:
        file.lose(_invalid(file, number, error, ""), records=None)


def _rows_within(value: Any, file: DataFile) -> list[Any] | None:
    """The rows of a document such as {"version": 1, "data": [...]}."""
    if not isinstance(value, dict) or any(holds_content(key, file.column) for key in value):
        return None
    keys = [key for key, rows in value.items() if isinstance(rows, list) and rows]
    if len(keys := [key for key in keys if isinstance(value[key][0], dict) or len(value) == 1]) > 1:
        raise InputError(f"{file.name}: two keys hold rows. Save one list as its own file.", quote=repr(keys[:2]))
    return list(value[keys[0]]) if keys else None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs) and any(inner != value[key] for key, inner in pairs):
        raise RowError("a key appears twice, with different values")
    return value


def _invalid(file: DataFile, number: int, error: Exception, line: str) -> InputError:
    detail = re.sub("( starting)? at$", "", getattr(error, "msg", str(error)))
    cause, quote = (f" ({detail})", line[:80]) if line else ("", detail[:200])  # ijson's words may repeat the row
    return InputError(f"{file.line(number)}: not valid JSON{cause}. Correct or remove the row.", quote=quote)
