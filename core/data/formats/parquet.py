"""Parquet, a small batch of the needed columns at a time."""

from typing import Any

from kiln.core.data.formats.files import GZIP_MAGIC, DataFile, Records
from kiln.core.data.rows import holds_content, no_content_column
from kiln.core.disk.text import CHUNK_BYTES
from kiln.core.errors import InputError

BATCH_ROWS = 256


def read_parquet(file: DataFile) -> Records:
    import pyarrow.parquet  # takes a fifth of a second, which other formats need not pay

    with file.path.open("rb") as raw:
        if raw.read(2) == GZIP_MAGIC:
            raise InputError(f"{file.name} is Parquet inside gzip, which cannot be read in pieces. Unpack it.")
    size, number = file.path.stat().st_size, 0
    try:
        with pyarrow.parquet.ParquetFile(file.path, buffer_size=CHUNK_BYTES, pre_buffer=False) as table:
            names = table.schema_arrow.names
            if not any(holds_content(name, file.column) for name in names):
                raise no_content_column(names, file.column).at(file.name)
            needed = [name for name in names if file.needs(name)]
            for batch in table.iter_batches(BATCH_ROWS, columns=needed, use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    yield file.row(number), {name: _as_text(value) for name, value in record.items()}
                file.report(size * number // max(table.metadata.num_rows, 1))
    except UnicodeDecodeError:
        raise InputError(f"{file.name}, near row {number or 1}: text that is not UTF-8. Export it again.") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{file.name} is damaged, or is not Parquet. Copy or export it again.", quote=str(error)
        ) from None


def _as_text(value: Any) -> Any:
    """Decode bytes, as which some writers store strings."""
    return value.decode() if isinstance(value, bytes) else value
