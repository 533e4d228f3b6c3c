"""What this machine can do at best, measured with torch on as many threads as Kiln's kernels use."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kiln.kernels.cores import thread_budget

TOKENS, DEPTH, OUTPUTS = 512, 576, 1536


@dataclass(frozen=True)
class Limits:
    flops: float  # per second, in float32
    bytes_read: float  # per second

    def __str__(self) -> str:
        return f"float32 matmul {self.flops / 1e9:.0f} GFLOP/s, memory read {self.bytes_read / 1e9:.1f} GB/s"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_seconds(work: Callable[[], object], repeats: int) -> float:
    return min(seconds(work) for _ in range(repeats))


def measure_limits() -> Limits:
    """The best of 50 products of 512 x 576 by 576 x 1536, and the best of 5 sums over 1 GiB."""
    torch.set_num_threads(thread_budget())
    left, right, memory = torch.randn(TOKENS, DEPTH), torch.randn(DEPTH, OUTPUTS), torch.ones(1 << 28)
    return Limits(
        2 * TOKENS * DEPTH * OUTPUTS / best_seconds(lambda: left @ right, 50),
        memory.nbytes / best_seconds(memory.sum, 5),
    )
