"""A data file as the readers see it: decompressed, decoded, and reporting how far it has been read."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.core.calibration.datasets.rows import is_needed
from kiln.core.errors import InputError
from kiln.core.text import CHUNK_BYTES, decode, split_lines, unreadable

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

    def needs(self, column: object) -> bool:
        return bool(column) if self.every_column else is_needed(column, self.column)

    def chunks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as raw:
                stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(GZIP_MAGIC) else raw
                while chunk := stream.read(CHUNK_BYTES):
                    self.report(raw.tell())
                    yield chunk
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.name} is a damaged or unfinished gzip file ({error}). Copy it again.") from None
        except OSError as error:
            raise unreadable(self.name, error) from None

    def pieces(self) -> Iterator[str]:
        return decode(self.chunks(), self.name)

    def lines(self) -> Iterator[str]:
        return split_lines(self.pieces(), self.name, ROW_LIMIT_CHARACTERS)

    def report(self, position: int) -> None:
        if self.on_position:
            self.on_position(position)

    def line(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def row(self, number: int) -> str:
        return f"{self.name}, row {number}"
