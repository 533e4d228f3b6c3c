"""What this machine can do at best, measured with torch on as many threads as Kiln's kernels use."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from kiln.kernels.cores import thread_budget

TOKENS, DEPTH, OUTPUTS = 512, 576, 1536


@dataclass(frozen=True)
class Limits:
    flops: float  # per second, in float32
    bytes_read: float  # per second
    bf16_flops: float  # no limit rests on it, but it says what a kernel with BF16 instructions could reach

    def __str__(self) -> str:
        products = f"float32 matmul {self.flops / 1e9:.0f} GFLOP/s, BF16 {self.bf16_flops / 1e9:.0f}"
        return f"{products}, memory read {self.bytes_read / 1e9:.1f} GB/s"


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
    plain, bf16 = (
        2 * TOKENS * DEPTH * OUTPUTS / best_seconds(partial(torch.mm, left.to(dtype), right.to(dtype)), 50)
        for dtype in (torch.float32, torch.bfloat16)
    )
    return Limits(plain, memory.nbytes / best_seconds(memory.sum, 5), bf16)
