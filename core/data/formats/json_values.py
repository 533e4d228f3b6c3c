"""JSON Lines and JSON, told apart by content: a series of values, or an array of them, is read a value at a time.

The standard library does the parsing. Streaming parsers would too, but they cannot name the line of a row.
"""

import json
import re
import reprlib
from typing import Any

from kiln.core.data.chats import RowError, is_turn
from kiln.core.data.formats.files import ROW_LIMIT_CHARACTERS, DataFile, Records
from kiln.core.data.rows import holds_content
from kiln.core.errors import InputError

MAX_TURNS = 100_000
NOT_SPACE = re.compile(r"\S")
LONGEST_LITERAL = len("\\ud83d\\ude00")  # an error this near the end of the buffer may only mean that more is to come


def read_json(file: DataFile) -> Records:
    scanner = Scanner(file)
    while start := scanner.peek():
        place = file.line(scanner.line)
        if start == "[":
            yield from _read_array(scanner, file)
            continue
        value = scanner.value()
        if not scanner.at_line_end() and scanner.peek() not in "{[":
            raise scanner.invalid("text follows the row")
        if scanner.values_read == 1 and not scanner.peek() and (key := _key_of_rows(value, file)):
            yield from ((f"{file.name}, item {number}", row) for number, row in enumerate(value[key], 1))
        else:
            yield place, value


def _read_array(scanner: "Scanner", file: DataFile) -> Records:
    """Read an array. An array holds rows, unless it holds messages: then it is one conversation."""
    array_place, first = file.line(scanner.line), True
    turns: list[Any] = []
    scanner.skip()
    while (start := scanner.peek()) != "]":
        if not start:
            raise scanner.invalid("the file ends before its closing ]")
        place, value = file.line(scanner.line), scanner.value()
        if turns or (first and is_turn(value) and not file.column):
            turns.append(value)
            if len(turns) > MAX_TURNS:
                raise InputError(f"{array_place}: a conversation of over {MAX_TURNS:,} messages. Split it into rows.")
        else:
            yield place, value
        first = False
        if scanner.peek() == ",":
            scanner.skip()
        elif scanner.peek() not in ("]", ""):
            raise scanner.invalid("a comma is missing before this row")
    scanner.skip()
    if turns:
        yield array_place, turns


def _key_of_rows(document: Any, file: DataFile) -> str | None:
    """Where the rows are in a document such as {"version": 1, "data": [...]}."""
    if not isinstance(document, dict) or any(holds_content(key, file.column) for key in document):
        return None
    keys = [key for key, value in document.items() if isinstance(value, list) and value]
    keys = [key for key in keys if isinstance(document[key][0], dict) or len(document) == 1]
    if len(keys) > 1:
        raise InputError(
            f"{file.name}: two keys hold rows. Save one list as its own file.", quote=reprlib.repr(keys[:2])
        )
    return keys[0] if keys else None


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        for key, inner in pairs:
            if inner is not value[key] and inner != value[key]:
                raise RowError("a key appears twice, with different values. Remove one.", quote=repr(key))
    return value


class Scanner:
    """A position in a stream of JSON text, of which little more than the current value is in memory."""

    def __init__(self, file: DataFile) -> None:
        self.file = file
        self.line = 1
        self.values_read = 0
        self._pieces = file.pieces()
        self._decode = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys).raw_decode
        self._buffer = ""
        self._position = 0

    def peek(self) -> str:
        """Move to the next character that is not a space, and return it; "" at the end."""
        while not (match := NOT_SPACE.search(self._buffer, self._position)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(match.start())
        return match[0]

    def skip(self) -> None:
        self._position += 1

    def at_line_end(self) -> bool:
        line = self.line
        return not self.peek() or self.line > line

    def value(self) -> Any:
        while True:
            try:
                value, end = self._decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - LONGEST_LITERAL
                if unfinished and self._read_more():
                    continue
                raise self._syntax_error(error) from None
            except RowError as error:
                raise error.at(self.file.line(self.line)) from None
            except (RecursionError, ValueError):
                raise self.invalid("nested too deeply, or a number is too long") from None
            self._move_to(end)
            self.values_read += 1
            return value

    def invalid(self, cause: str, quote: str | None = None) -> InputError:
        return InputError(
            f"{self.file.line(self.line)}: not valid JSON: {cause}. Correct or remove the row.", quote=quote
        )

    def _syntax_error(self, error: json.JSONDecodeError) -> InputError:
        cause = re.sub(r"( starting)? at$", "", error.msg[0].lower() + error.msg[1:])
        if error.msg.startswith("Invalid control") and error.doc[error.pos] == "\n":
            cause = "the line ends inside a string"
        elif error.pos == len(error.doc):
            cause = "the file ends inside this row"
        if (lines_on := error.doc.count("\n", self._position, error.pos)) and error.pos < len(error.doc):
            cause += f" on line {self.line + lines_on}"
        return self.invalid(cause, error.doc[error.pos : error.pos + 40].partition("\n")[0] or None)

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        if len(self._buffer) - self._position > ROW_LIMIT_CHARACTERS:
            raise InputError(
                f"{self.file.line(self.line)}: this JSON value is longer than {ROW_LIMIT_CHARACTERS:,} characters. "
                "Split it, or write its rows as JSON Lines."
            )
        piece = next(filter(None, self._pieces), "")
        if piece:
            self._buffer, self._position = self._buffer[self._position :] + piece, 0
        return bool(piece)
