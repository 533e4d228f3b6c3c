"""Where a server keeps its weights and its KV cache."""

import ctypes
import mmap
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from kiln.core.host.allocator import reuse_freed_memory
from kiln.kernels.linear import PackedWeight, Weight, pack

SLAB_BYTES = 1 << 30  # address space; only the part in use is resident
CACHE_LINE = 64


def untouched_zeros(size: int, device: torch.device | None = None) -> Tensor:
    """Bytes that take up memory only as they come into use."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.int8)


class _HugePages:
    """Memory for weights. Every step reads them all, and each 4 KiB page would cost a walk and stop the prefetcher."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.int8, device="cpu")

    def copy_of(self, tensor: Tensor) -> Tensor:
        size = tensor.nbytes + -tensor.nbytes % CACHE_LINE
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # not every system has them
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.int8)
        taken, self._free = self._free[: tensor.nbytes], self._free[size:]
        return taken.view(tensor.dtype).view(tensor.shape).copy_(tensor)


_huge_pages = _HugePages()


def pack_for_serving(weight: Weight) -> PackedWeight:
    """Pack a weight onto huge pages. This scrambles `weight.values`, which the caller then drops."""
    _return_freed_memory()  # the weights packed so far, or the model would be resident twice
    packed = pack(weight, in_place=True)
    scales = None if packed.scales is None else _huge_pages.copy_of(packed.scales)
    return replace(packed, panels=_huge_pages.copy_of(packed.panels), scales=scales)


def prepare_heap() -> None:
    """Give back what loading freed, and keep what is freed later: a prefill retakes megabytes in every layer."""
    _return_freed_memory()
    reuse_freed_memory()


def _return_freed_memory() -> None:
    with suppress(AttributeError):  # glibc only
        ctypes.CDLL(None).malloc_trim(0)
