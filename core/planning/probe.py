"""How fast this host computes, from a fraction of a second of each kind of work."""

import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch
from torch import Tensor

from kiln.core.host.accelerators import DeviceName, open_device
from kiln.core.host.isolation import run_for_device
from kiln.core.progress import Progress, no_progress

TOKENS, CARD_TOKENS, MOST_WIDTH = 512, 16_384, 2048
STREAMED_VALUES, HASHED_BYTES = 1 << 23, 1 << 22
REPEATS = 5


@dataclass(frozen=True)
class Rates:
    """Each is per second."""

    flop: float  # in matrix products of the type that the model is run in
    float32_flop: float
    streamed_bytes: float  # read or written by an elementwise operation
    hashed_bytes: float  # on one core


@cache
def probe(hidden: int, device: DeviceName, bf16: bool) -> Rates:
    return run_for_device(device, _probe, (min(hidden, MOST_WIDTH), device, bf16 or device != "cpu"), no_progress)


def _probe(width: int, name: DeviceName, bf16: bool, progress: Progress) -> Rates:
    device, tokens = open_device(name), TOKENS if name == "cpu" else CARD_TOKENS

    def flop(dtype: torch.dtype) -> float:
        return product_rate(
            lambda weight: lambda rows: rows @ weight.T, torch.ones(tokens, width, dtype=dtype, device=device)
        )

    values, data = torch.ones(STREAMED_VALUES * tokens // TOKENS, device=device), bytes(HASHED_BYTES)
    streamed = 2 * values.nbytes / median_seconds(lambda: float(values.neg_()[0]))
    plain = flop(torch.float32)
    hashed = HASHED_BYTES / median_seconds(lambda: hashlib.sha256(data))
    return Rates(flop(torch.bfloat16) if bf16 else plain, plain, streamed, hashed)


def product_rate(bind: Callable[[Tensor], Callable[[Tensor], Tensor]], rows: Tensor) -> float:
    """FLOP a second. `bind` takes a weight, and gives what multiplies rows by it."""
    multiply = bind(weight := rows.new_ones(2 * rows.shape[1], rows.shape[1]))
    return 2 * len(rows) * weight.numel() / median_seconds(lambda: float(multiply(rows)[0, 0]))  # waits for a card


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return median(times[1:])
