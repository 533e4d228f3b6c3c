"""Have glibc reuse large blocks, instead of asking the kernel for fresh pages for every tensor."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
REUSED_BLOCK_BYTES = 32 << 20  # the most that glibc allows
KEPT_FREE_BYTES = 256 << 20


def reuse_freed_memory() -> None:
    """Keep freed blocks, for the rest of the process. Page faults take a fifth of a small model's pass."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, REUSED_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, KEPT_FREE_BYTES)


def return_freed_memory() -> None:
    """Give freed memory back. It stays in the threads' arenas, where the next stage could not use it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
