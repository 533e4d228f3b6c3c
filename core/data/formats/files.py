"""A data file as the readers see it: decompressed, decoded, and reporting how far it has been read."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kiln.core.disk.files import unreadable
from kiln.core.disk.text import DAMAGE, HEAD_BYTES, decode
from kiln.core.errors import InputError

ROW_LIMIT_CHARACTERS = 32_000_000
PIECE_CHARACTERS = 1 << 16
# Logs that repeat one long system prompt shrink to a 150th. Only padding shrinks much further.
GZIP_RATIO, GZIP_ALLOWANCE_BYTES = 400, 1 << 28
GZIP_MAGIC = b"\x1f\x8b"
BAD_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)

Records = Iterator[tuple[str, Any]]  # a place, such as "logs.jsonl, line 3", and what is there


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    column: str | None = None
    text_unit: str | None = None
    on_position: Callable[[int], None] | None = None  # bytes of the file on disk
    every_column: bool = False  # of a table; otherwise only those that a row is read from
    any_columns: bool = False  # its records are not rows, so a table need have no column that holds one
    # With this, damage is passed over. It hears of the cause, and how many records are lost: None for all that follow.
    on_loss: Callable[[InputError, int | None], None] | None = None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            with self.path.open("rb") as raw:
                yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
        except BAD_GZIP:
            self.lose(InputError(f"{self.name} is a damaged or unfinished gzip file. Copy it again."), records=None)
        except OSError as error:
            raise unreadable(self.name, error) from None

    @cached_property
    def head(self) -> bytes:
        head = b""
        with self.opened() as stream, suppress(*BAD_GZIP):  # `read` would drop what precedes a cut
            while part := stream.read1(HEAD_BYTES - len(head)):
                head += part
        return head

    def preview(self) -> list[str]:
        """About the lines of its head. Damage is left for the reading itself to report."""
        lines, size = [], 0
        for line in replace(self, on_position=None, on_loss=lambda cause, records: None).pieces():
            lines.append(line.strip(DAMAGE))
            if (size := size + len(line)) > PIECE_CHARACTERS * 4:
                break
        return lines

    def pieces(self, size: int = PIECE_CHARACTERS) -> Iterator[str]:
        with self.opened() as stream:
            raw, unreported = getattr(stream, "fileobj", stream), 0
            for piece in decode(stream, self.head, self.name, size, mark_damage=bool(self.on_loss)):
                if (unreported := unreported + len(piece)) > HEAD_BYTES:
                    unreported = 0
                    self.report(raw.tell())
                    if stream.tell() > GZIP_ALLOWANCE_BYTES + GZIP_RATIO * raw.tell():
                        raise InputError(f"{self.name} unpacks to over {GZIP_RATIO} times its size. Unpack it first.")
                yield piece

    def lines(self) -> Iterator[str]:
        for number, line in enumerate(self.pieces(ROW_LIMIT_CHARACTERS + 1), 1):
            if len(line) > ROW_LIMIT_CHARACTERS:
                raise self.too_long(number)
            # A log that was emptied while open has NULs before its first record, and after a crash behind its last.
            if line := line.strip(DAMAGE):
                yield line

    def too_long(self, line: int) -> InputError:
        return InputError(f"{self.line(line)}: this row is longer than {ROW_LIMIT_CHARACTERS:,} characters. Split it.")

    def lose(self, cause: InputError, records: int | None) -> None:
        """`records` is 0 for a last line that is still being written."""
        if not self.on_loss:
            raise cause from None
        self.on_loss(cause, records)

    def report(self, position: int) -> None:
        if self.on_position:
            self.on_position(position)

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def row(self, number: int) -> str:
        return f"{self.name}, row {number}"
