"""Run batches side by side on a CPU. That keeps cores busier than splitting every small operation between them."""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from kiln.kernels.cores import thread_budget
from kiln.kernels.registry import native

Result = TypeVar("Result")
MOST_LANES = 4  # each holds one batch's activations


def in_lanes(work: Callable[[int], Result], count: int, device: torch.device) -> Generator[Result, None, None]:
    """`work(0)`, `work(1)` and so on, in that order."""
    threads = torch.get_num_threads()
    lanes = max(lanes for lanes in range(1, MOST_LANES + 1) if threads % lanes == 0) if device.type == "cpu" else 1
    shared = count - count % lanes if lanes > 1 else 0  # the rest would leave lanes empty, so each gets all threads
    if shared:
        pool = ThreadPoolExecutor(lanes, initializer=_start_lane, initargs=(threads // lanes,))
        native().set_threads(1)
        try:
            yield from pool.map(work, range(shared))
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)
            native().set_threads(thread_budget())
    yield from map(work, range(shared, count))


def _start_lane(threads: int) -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
