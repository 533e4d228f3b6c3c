"""A pickled pandas DataFrame, as Intel's scripts use, read without running anything that the pickle names.

Every class and function in the pickle is replaced by a `Call` that only records its arguments, and the columns are then
picked out of that record. So pandas is not imported, and it does not matter which of its versions wrote the file.
"""

import io
import pickle
from collections.abc import Sequence
from typing import Any

from kiln.core.data.cells import UNREAD
from kiln.core.data.formats.files import DataFile, Records
from kiln.core.data.rows import holds_content, is_needed, no_content_column
from kiln.core.errors import InputError

PICKLE_LIMIT_BYTES = 512_000_000  # unlike the other formats, a pickle is in memory whole
EXPECTED_PACKAGES = {"pandas", "numpy", "pyarrow", "datetime", "pytz", "zoneinfo", "decimal"}
EXPECTED_BUILTINS = {"slice", "bytearray", "bytes", "set", "frozenset", "complex", "range", "xrange", "object"}
EXPECTED_HELPERS = {"_codecs.encode", "copyreg._reconstructor", "copy_reg._reconstructor", "functools.partial"}
ADVICE = "Save the table with to_parquet() or to_json(orient='records', lines=True)."


class Call:
    """Stands in for a class or function, and for what calling it would have returned."""

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *args: Any) -> "Call":
        call = super().__new__(cls)
        call.args = args
        return call

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"<{self.name}>"


class RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Call]:
        if not (
            module.partition(".")[0] in EXPECTED_PACKAGES
            or (module in ("builtins", "__builtin__") and name in EXPECTED_BUILTINS)
            or f"{module}.{name}" in EXPECTED_HELPERS
        ):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is no part of a plain table")
        return type("Call", (Call,), {"name": name})


def read_pickle(file: DataFile) -> Records:
    try:
        columns = _needed_columns(_unpickle(file), file)
        records = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(f"{file.name} cannot be read as a pickled DataFrame. {ADVICE}", quote=str(error)) from None
    except Exception:  # the pickle module documents that damaged input may raise anything
        raise InputError(f"{file.name} is damaged, or is a kind of DataFrame that Kiln cannot read. {ADVICE}") from None
    for number, record in enumerate(records, 1):
        yield file.row(number), record


def _unpickle(file: DataFile) -> Any:
    content = io.BytesIO()
    with file.opened() as stream:
        while chunk := stream.read(1 << 20):
            content.write(chunk)
            if max(content.tell(), file.path.stat().st_size) > PICKLE_LIMIT_BYTES:
                raise InputError(
                    f"{file.name} is over the limit of {PICKLE_LIMIT_BYTES:,} bytes for a pickle. {ADVICE}"
                )
    content.seek(0)
    return RecordingUnpickler(content).load()


def _needed_columns(frame: Any, file: DataFile) -> dict[str, list[Any]]:
    if not isinstance(frame, Call) or "DataFrame" not in (frame.name, *(getattr(a, "name", "") for a in frame.args)):
        raise pickle.UnpicklingError(f"it holds a {frame.name if isinstance(frame, Call) else type(frame).__name__}")
    manager = frame.state.get("_mgr") or frame.state["_data"]
    if manager.state is None:
        blocks, axes = [block.args[:2] for block in manager.args[0]], manager.args[1]
    else:  # before pandas 1.3
        layout = manager.state[3]["0.14.1"]
        blocks, axes = [(block["values"], block["mgr_locs"]) for block in layout["blocks"]], layout["axes"]
    names = _index_values(axes[0])
    if not (file.any_columns or any(holds_content(name, file.column) for name in names)):
        raise no_content_column(names, file.column).at(file.name)

    columns: dict[str, list[Any]] = {}
    for values, placement in blocks:
        positions = _positions(placement, len(names))
        needed = [(order, names[at]) for order, at in enumerate(positions)]
        needed = [(order, name) for order, name in needed if file.every_column or is_needed(name, file.column)]
        cells = _cells(values) if needed else []
        length = len(cells) // max(len(positions), 1)  # a block is [its columns, rows]
        for order, name in needed:
            if name in columns:
                raise InputError(f"{file.name}: two columns have one name. Rename one.", quote=repr(name))
            columns[name] = cells[order * length : (order + 1) * length]
    rows = max(map(len, columns.values()), default=0)
    return {name: [UNREAD] * rows for name in names} | columns


def _index_values(index: Call) -> list[Any]:
    return _cells(index.args[1]["data"]) if "data" in index.args[1] else []


def _positions(placement: Call, column_count: int) -> Sequence[int]:
    return range(column_count)[slice(*placement.args)] if placement.name == "slice" else _cells(placement)


def _cells(array: Any) -> list[Any]:
    """The elements of a NumPy, pandas or Arrow array, flat."""
    if array.name == "_reconstruct":
        _, shape, dtype, by_column, data = array.state
        if isinstance(data, list):
            return [_plain(cell) for cell in data]
        return _numbers(data, dtype, shape, "F" if by_column else "C")
    if array.name == "_frombuffer":
        return _numbers(*array.args[:4])
    if array.name == "_restore_array":
        return _arrow_strings(*array.args[0][:5])
    if array.name == "chunked_array":
        return [cell for chunk in array.args[0] for cell in _cells(chunk)]
    if isinstance(array.state, dict):
        return _cells(next(array.state[key] for key in ("_pa_array", "_data", "_ndarray") if key in array.state))
    dtype, inner = sorted(array.state[:2], key=lambda part: not part.name.endswith("Dtype"))
    if dtype.name == "CategoricalDtype":
        categories = _index_values(dtype.state["categories"])
        return [categories[code] if code >= 0 else None for code in _cells(inner)]
    return _cells(inner)


def _plain(cell: Any) -> Any:
    if isinstance(cell, type) and getattr(cell, "name", "") == "NA":
        return None
    return _cells(cell) if isinstance(cell, Call) and cell.name == "_reconstruct" else cell


def _numbers(data: Any, dtype: Call, shape: tuple[int, ...], order: Any) -> list[Any]:
    """Read a block of numbers. An empty text column is stored as NaNs, in one block with the table's other floats."""
    import numpy

    # A time's unit is recorded apart from its type, so it is read as a count since 1970.
    flat = numpy.frombuffer(_bytes(data), dtype.state[1] + dtype.args[0].replace("M8", "i8").replace("m8", "i8"))
    return flat.reshape(shape, order=order).ravel().tolist()


def _arrow_strings(kind: Call, length: int, nulls: int, offset: int, buffers: list[Any]) -> list[Any]:
    import pyarrow

    string_type = {"string": pyarrow.string(), "large_string": pyarrow.large_string()}[kind.args[0]]
    contents = [buffer and pyarrow.py_buffer(_bytes(buffer.args[0])) for buffer in buffers]
    array = pyarrow.Array.from_buffers(string_type, length, contents, nulls, offset)
    array.validate(full=True)
    return array.to_pylist()


def _bytes(data: Any) -> bytes:
    """Read bytes. Older protocols have no opcode for bytes or a bytearray, and build them by a call."""
    if not isinstance(data, Call):
        return bytes(memoryview(data))
    if data.name == "encode":
        return data.args[0].encode("latin-1")
    return _bytes(data.args[0]) if data.args else b""
