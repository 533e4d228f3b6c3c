"""A data file as the readers see it: decompressed, decoded, and reporting how far it has been read."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from kiln.core.data.rows import is_needed
from kiln.core.disk.text import CHUNK_BYTES, DAMAGE, decode, split_lines, unreadable
from kiln.core.errors import InputError

ROW_LIMIT_CHARACTERS = 32_000_000
GZIP_MAGIC = b"\x1f\x8b"

Records = Iterator[tuple[str, Any]]  # a place, such as "logs.jsonl, line 3", and what is there


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str
    column: str | None = None
    text_unit: str | None = None
    on_position: Callable[[int], None] | None = None  # bytes of the file on disk
    every_column: bool = False  # of a table; otherwise only those that a row is read from
    # With this, damage is passed over. It hears of the cause, and how many records are lost: None for all that follow.
    on_loss: Callable[[InputError, int | None], None] | None = None

    def needs(self, column: object) -> bool:
        return bool(column) if self.every_column else is_needed(column, self.column)

    def chunks(self) -> Iterator[bytes]:
        chunk = bytearray()
        try:
            with self.path.open("rb") as raw:
                stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
                while part := stream.read1(CHUNK_BYTES - len(chunk)):  # `read` would drop what precedes a cut
                    chunk += part
                    self.report(raw.tell())
                    if len(chunk) == CHUNK_BYTES:
                        yield bytes(chunk)
                        chunk.clear()
        except (gzip.BadGzipFile, EOFError, zlib.error):
            self.lose(InputError(f"{self.name} is a damaged or unfinished gzip file. Copy it again."), records=None)
        except OSError as error:
            raise unreadable(self.name, error) from None
        if chunk:
            yield bytes(chunk)

    def pieces(self) -> Iterator[str]:
        return decode(self.chunks(), self.name, mark_damage=bool(self.on_loss))

    def lines(self) -> Iterator[str]:
        lines = split_lines(self.pieces(), self.name, ROW_LIMIT_CHARACTERS)
        # A log that was emptied while open has NULs before its first record, and after a crash they follow its last.
        return filter(None, (line.strip(DAMAGE) for line in lines)) if self.on_loss else lines

    def lose(self, cause: InputError, records: int | None) -> None:
        if not self.on_loss:
            raise cause from None
        self.on_loss(cause, records)

    def for_preview(self) -> Self:
        """A copy with which to look at the start, without reporting progress or losses twice."""
        return replace(self, on_position=None, on_loss=(lambda cause, records: None) if self.on_loss else None)

    def report(self, position: int) -> None:
        if self.on_position:
            self.on_position(position)

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def row(self, number: int) -> str:
        return f"{self.name}, row {number}"
