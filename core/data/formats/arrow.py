"""Parquet and Arrow, a small batch of the needed columns at a time."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from kiln.core.data.cells import UNREAD
from kiln.core.data.formats.files import GZIP_MAGIC, DataFile, Records
from kiln.core.data.rows import holds_content, is_needed, no_content_column
from kiln.core.errors import InputError

BATCH_ROWS = 256
BUFFER_BYTES = 1 << 20


def read_parquet(file: DataFile) -> Records:
    def batches() -> Iterator[tuple[Any, Any, float]]:
        import pyarrow.parquet  # takes a fifth of a second, which other formats need not pay

        with pyarrow.parquet.ParquetFile(file.path, buffer_size=BUFFER_BYTES, pre_buffer=False) as table:
            schema, rows = table.schema_arrow, max(table.metadata.num_rows, 1)
            found = table.iter_batches(BATCH_ROWS, columns=_needed(schema, file), use_threads=False)
            yield from ((schema, batch, min(number * BATCH_ROWS / rows, 1)) for number, batch in enumerate(found, 1))

    return _records(file, "Parquet", batches)


def read_arrow(file: DataFile) -> Records:
    """A stream, as `datasets` saves it, or a Feather file."""

    def batches() -> Iterator[tuple[Any, Any, float]]:
        import pyarrow.ipc

        with pyarrow.OSFile(str(file.path)) as source:
            source.seek(8 if file.head.startswith(b"ARROW1") else 0)  # a file is a stream between two marks
            stream = pyarrow.ipc.open_stream(source)
            needed = _needed(stream.schema, file)
            yield from ((stream.schema, batch.select(needed), source.tell() / source.size()) for batch in stream)

    return _records(file, "Arrow", batches)


def _needed(schema: Any, file: DataFile) -> list[str]:
    if not (file.any_columns or any(holds_content(name, file.column) for name in schema.names)):
        raise no_content_column(schema.names, file.column).at(file.name)
    return [name for name in schema.names if file.every_column or is_needed(name, file.column)]


def _records(file: DataFile, label: str, batches: Callable[[], Iterator[tuple[Any, Any, float]]]) -> Records:
    import pyarrow

    with file.path.open("rb") as raw:
        if raw.read(2) == GZIP_MAGIC:
            raise InputError(f"{file.name} is {label} inside gzip, which cannot be read in pieces. Unpack it.")
    size, number = file.path.stat().st_size, 0
    try:
        for schema, batch, share in batches():
            unread = {one.name: UNREAD for one in schema if not pyarrow.types.is_primitive(one.type)}
            kinds = {one.name: one.type for one in schema}
            for record in batch.to_pylist():
                number += 1
                yield file.row(number), unread | {name: _plain(value, kinds[name]) for name, value in record.items()}
            file.report(int(size * share))
    except UnicodeDecodeError:
        raise InputError(f"{file.name}, near row {number or 1}: text that is not UTF-8. Export it again.") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file.name} is damaged, or is not {label}. Copy or export it again.", quote=str(error)
        ) from None


def _plain(value: Any, kind: Any) -> Any:
    """Undo what Arrow does to JSON: every object gets the keys of all the others, and mixed values become text."""
    if isinstance(value, dict):
        return {key: _plain(inner, kind.field(key).type) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_plain(inner, getattr(kind, "value_type", None)) for inner in value]
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    return value.decode() if isinstance(value, bytes) else value  # some writers store strings so
