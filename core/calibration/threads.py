"""Run batches side by side on a CPU. That keeps cores busier than splitting every small operation between them."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from kiln.kernels.cores import thread_budget
from kiln.kernels.registry import native

Result = TypeVar("Result")
MOST_AT_ONCE = 4  # each holds one batch's activations
_THIS_THREAD = threading.local()


def side_by_side(threads: int) -> int:
    return max(size for size in range(1, MOST_AT_ONCE + 1) if threads % size == 0)


def map_in_threads(work: Callable[[int], Result], count: int, device: torch.device) -> Generator[Result, None, None]:
    """Yield `work(0)`, `work(1)` and so on in order, computing a few at a time."""
    threads = torch.get_num_threads()
    at_once = side_by_side(threads) if device.type == "cpu" and not hasattr(_THIS_THREAD, "is_worker") else 1
    shared = count - count % at_once if at_once > 1 else 0  # the rest would leave cores idle, so each gets them all
    if shared:
        pool = ThreadPoolExecutor(at_once, initializer=_start_thread, initargs=(threads // at_once,))
        native().set_threads(1)
        try:
            yield from pool.map(work, range(shared))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)
            native().set_threads(thread_budget())
    yield from map(work, range(shared, count))


def _start_thread(threads: int) -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    _THIS_THREAD.is_worker = True
