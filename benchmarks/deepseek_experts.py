"""The MXFP4 expert operator at one token, beside dequantizing the chosen experts and multiplying in torch.

    .venv/bin/python benchmarks/deepseek_experts.py

The widths are V4-Flash's. Each call takes other experts, so that no weight is found in a CPU cache. Torch gets the
checkpoint's own layout, and the fastest of three ways to use it. The exit status is 1 if the goal is missed.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
from processes import report
from torch import Tensor

from kiln.kernels import mxfp4

HIDDEN, WIDTH, EXPERTS, CHOSEN, CLAMP = 4096, 2048, 36, 6, 10.0
LEVELS = torch.tensor([*mxfp4.LEVELS, *(-level for level in mxfp4.LEVELS)])
PAIRS = torch.stack([LEVELS.repeat(16), LEVELS.repeat_interleave(16)], dim=1)  # the two values of each byte

Matrix = tuple[Tensor, Tensor]  # codes and exponents
Product = Callable[[Tensor, Matrix], Tensor]


def random_matrix(rows: int, columns: int) -> Matrix:
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    return codes, torch.randint(118, 122, (rows, columns // mxfp4.GROUP), dtype=torch.uint8)


def dequantized_product(dtype: torch.dtype, rows_at_once: int, x: Tensor, matrix: Matrix) -> Tensor:
    """A byte's two values are looked up as one wider word, which is the fastest lookup that torch has."""
    table = PAIRS.to(dtype).view(torch.int32 if dtype == torch.bfloat16 else torch.int64)[:, 0].contiguous()
    parts = []
    for codes, exponents in zip(*(part.split(rows_at_once) for part in matrix), strict=True):
        values = table.index_select(0, codes.flatten().int()).view(dtype).view(*exponents.shape, mxfp4.GROUP)
        parts.append(x.to(dtype) @ values.mul_(mxfp4.decode_e8m0(exponents).to(dtype)[..., None]).flatten(1).T)
    return torch.cat(parts, dim=1)


def median_ms(run: Callable[[Tensor], Tensor]) -> float:
    seconds = []
    for ids in torch.arange(EXPERTS, dtype=torch.int32).view(-1, 1, CHOSEN):
        start = time.perf_counter()
        run(ids)
        seconds.append(time.perf_counter() - start)
    return 1000 * statistics.median(seconds)


def main() -> int:
    torch.manual_seed(0)
    gate_ups = [random_matrix(2 * WIDTH, HIDDEN) for _ in range(EXPERTS)]
    downs = [random_matrix(HIDDEN, WIDTH) for _ in range(EXPERTS)]
    stacks = [
        mxfp4.Mxfp4Stack(
            torch.stack([mxfp4.interleave_codes(codes) for codes, _ in matrices]),
            torch.stack([mxfp4.interleave_scales(exponents) for _, exponents in matrices]),
        )
        for matrices in (gate_ups, downs)
    ]
    x, shares = torch.randn(1, HIDDEN).bfloat16(), torch.full((1, CHOSEN), 1 / CHOSEN)

    def native(ids: Tensor) -> Tensor:
        return mxfp4.mix_mxfp4_experts(x, ids, shares, stacks[0], stacks[1], CLAMP)

    def in_torch(product: Product, ids: Tensor) -> Tensor:
        out = torch.zeros(x.shape)
        for expert, share in zip(ids[0].tolist(), shares[0], strict=True):
            inner = mxfp4.clamped_swiglu(*product(x, gate_ups[expert]).chunk(2, dim=1), CLAMP)
            out += product(inner * share, downs[expert])
        return out

    ways = {
        "whole matrices in float32": partial(dequantized_product, torch.float32, HIDDEN),
        "256 rows at a time in float32": partial(dequantized_product, torch.float32, 256),
        "256 rows at a time in BF16": partial(dequantized_product, torch.bfloat16, 256),
    }
    first, peers = torch.arange(CHOSEN, dtype=torch.int32)[None], []
    print(f"{torch.get_num_threads()} threads")
    for name, product in ways.items():
        expected = in_torch(product, first)
        if (native(first) - expected).norm() > 0.02 * expected.norm():
            sys.exit(f"The operator and torch ({name}) disagree.")
        peers.append(median_ms(partial(in_torch, product)))
        report(f"torch, {name}", peers[-1], "ms")
    ours = median_ms(native)
    report("Kiln", ours, "ms")
    return 0 if report("speed-up over the fastest", min(peers) / ours, "x", at_least=3) else 1


if __name__ == "__main__":
    sys.exit(main())
