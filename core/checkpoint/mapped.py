"""Tensors of any safetensors dtype, a few rows at a time, so that one larger than memory can be read."""

import mmap
import warnings
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.checkpoint.tensors import TensorInfo
from kiln.core.errors import InputError

TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # an exponent, which must never be converted as a number
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def map_rows(folder: Path, info: TensorInfo, start: int = 0, stop: int | None = None) -> Tensor:
    """Map some rows of a tensor into memory.

    Read only: writing to the result ends the process. Its pages leave the process when it is dropped.
    """
    rows, dtype = info.shape[0] if info.shape else 1, TORCH_DTYPES[info.dtype]
    count = min(rows if stop is None else stop, rows) - start
    shape = (count, *info.shape[1:]) if info.shape else ()
    if not (info.nbytes and count):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    offset, size = info.offset + info.nbytes // rows * start, info.nbytes // rows * count
    lead = offset % mmap.ALLOCATIONGRANULARITY
    try:
        with (folder / info.file).open("rb") as file:
            pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_READ, offset=offset - lead)
    except (OSError, ValueError) as error:
        raise InputError(f"{folder / info.file} cannot be read ({error}). Fetch it again.") from None
    with warnings.catch_warnings(action="ignore"):  # torch has no read-only tensors, and says so
        raw = torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
    return (raw.clone() if offset % dtype.itemsize else raw).view(dtype).view(shape)
