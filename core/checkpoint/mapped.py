"""Map a span of a file into memory, so that a tensor larger than memory can be read a few rows at a time."""

import ctypes
import mmap
import os
import weakref
from pathlib import Path

import torch
from torch import Tensor

_LIBC = ctypes.CDLL(None, use_errno=True)
_LIBC.mmap.restype = ctypes.c_ssize_t
_LIBC.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_LIBC.munmap.argtypes = (ctypes.c_ssize_t, ctypes.c_size_t)


def map_bytes(path: Path, offset: int, size: int, *, writable: bool) -> Tensor:
    """The pages leave the process with the tensor, and writing to them never changes the file.

    torch maps a file from its start, and Python's `mmap` holds a descriptor: a layer has thousands of experts.
    """
    lead, access = offset % mmap.ALLOCATIONGRANULARITY, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    with path.open("rb") as file:
        if offset + size > os.fstat(file.fileno()).st_size:
            raise OSError("it has become shorter")
        address = _LIBC.mmap(None, lead + size, access, mmap.MAP_PRIVATE, file.fileno(), offset - lead)
    if address == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    pages = (ctypes.c_char * (lead + size)).from_address(address)
    weakref.finalize(pages, _LIBC.munmap, address, lead + size).atexit = False
    return torch.frombuffer(pages, dtype=torch.uint8, offset=lead)
