"""INC's `.npz`: a zip whose one member is a pickled dict with arrays for leaves."""

import io
import pickle
import pickletools
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from kiln.core.errors import InputError

_MEMBER = "arr_0.npy"
_FLOAT_TYPES = ("f2", "f4", "f8")
# What zipfile, numpy and pickle raise between them on damaged bytes.
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, RuntimeError, MemoryError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError),
)


def npz_bytes(document: dict[str, Any]) -> bytes:
    """What `numpy.savez` writes, with a fixed date so that equal documents give equal bytes."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped, zipped.open(zipfile.ZipInfo(_MEMBER), "w") as member:
        np.lib.format.write_array(member, np.array(document, dtype=object), allow_pickle=True)
    return archive.getvalue()


def read_npz(path: Path, limit_bytes: int) -> Any:
    """The document, with a `PickledArray` for each array. Nothing that the pickle names is imported or run."""
    try:
        with zipfile.ZipFile(path) as zipped, zipped.open(_MEMBER) as member:
            content = member.read(limit_bytes + 1)
        if len(content) > limit_bytes:
            raise InputError(f"{path} unpacks to more than {limit_bytes >> 20} MiB, the limit for a measurement file.")
        (document,) = _Unpickler(io.BytesIO(_checked_pickle(content))).load().content
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise InputError(f"{path} is not an .npz file as INC writes them ({error}). Copy or record it again.") from None
    return document


class _PickledType:
    """Stands in for `numpy.dtype`."""

    code: Any = None
    byte_order: Any = None

    def __init__(self, code: Any, *_flags: Any) -> None:
        self.code = code

    def __setstate__(self, state: Any) -> None:
        self.byte_order = state[1]


class PickledArray:
    """Stands in for `numpy.ndarray`, whose own unpickling trusts the sizes and types that it is given."""

    shape: Any = None
    dtype: Any = None
    content: Any = None

    def __init__(self, *_arguments: Any) -> None:
        """The contents arrive through `__setstate__`."""

    def __setstate__(self, state: Any) -> None:
        _version, self.shape, self.dtype, _fortran_order, self.content = state

    def tolist(self) -> Any:
        """The values as `numpy.ndarray.tolist` gives them; None unless this is a well-formed array of floats."""
        dtype = self.dtype
        if not isinstance(dtype, _PickledType) or dtype.code not in _FLOAT_TYPES or not self.content:
            return None
        try:
            return np.frombuffer(self.content, dtype.byte_order + dtype.code).reshape(self.shape).tolist()
        except (ValueError, TypeError):
            return None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("numpy", "dtype"):
            return _PickledType
        if (module, name) == ("numpy", "ndarray"):
            return PickledArray
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name == "_reconstruct":
            return PickledArray
        raise pickle.UnpicklingError(f"it names {module}.{name}, which Kiln will not load")


def _checked_pickle(content: bytes) -> bytes:
    stream = io.BytesIO(content)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise ValueError("unexpected array header")
    header_length = int.from_bytes(stream.read(2), "little")
    pickled = content[stream.tell() + header_length :]
    # The unpickler allocates a table as long as the largest index that it is told to store at.
    for opcode, argument, _position in pickletools.genops(pickled):
        if opcode.name in ("PUT", "LONG_BINPUT") and isinstance(argument, int) and argument > len(pickled):
            raise ValueError("the pickle is malformed")
    return pickled
