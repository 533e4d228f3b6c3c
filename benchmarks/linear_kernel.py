"""The linear kernel against this machine's limits, and the split router product against float32.

    .venv/bin/python benchmarks/linear_kernel.py [SCHEME...]

The exit status is 1 if a scheme misses 80% of memory bandwidth at one token, or 90% of torch's matmul at 512.
Four bits must reach 70% at one token, counting their scales.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from cpu_limits import DEPTH, OUTPUTS, TOKENS, best_seconds, measure_limits

from kiln.kernels.fp8 import to_fp8
from kiln.kernels.int4 import to_words
from kiln.kernels.linear import PackedWeight, Weight, linear
from kiln.kernels.registry import describe_choice
from kiln.kernels.replay import record
from kiln.kernels.split_product import SplitProduct, reference_router_product
from kiln.serving.cpu.memory import pack_for_serving

# Shares of the bandwidth at one token, and of torch's product at 512.
GOALS = dict.fromkeys(("FP8 static", "FP8 per token", "FP8 block", "BF16"), (0.8, 0.9)) | {"4 bits": (0.7, 0)}
GROUP = 64
STREAMED_BYTES = 1 << 30  # as much as the bandwidth is measured on, so that no cache holds the weights
ROUNDS = 5
ROUTER_EXPERTS, ROUTER_DEPTH = 384, 4096


def random_weight(scheme: str) -> Weight:
    values = torch.randn(OUTPUTS, DEPTH)
    if scheme == "BF16":
        return Weight(values.bfloat16())
    if scheme == "4 bits":
        return Weight(to_words(values.round().clamp(-8, 7)), torch.rand(OUTPUTS, DEPTH // GROUP).bfloat16())
    scale = torch.full((-(-OUTPUTS // 128), -(-DEPTH // 128)) if "block" in scheme else (OUTPUTS, 1), 1 / 32)
    return Weight(to_fp8(values, 1 / 32, 240), scale, 240, torch.tensor([1 / 16]) if "static" in scheme else None)


def replayed_products(tokens: int, weights: list[PackedWeight]) -> Callable[[], object]:
    """Rounding the input, the product and the scaling; replayed as in a decode step, so without Python's share."""
    x = torch.randn(tokens, DEPTH).bfloat16()
    return record(lambda: [linear(x, weight) for weight in weights]).replay


def report_linear(scheme: str) -> bool:
    """Each round times the limits, then the kernel in the same way. Returns whether the medians reach the goals."""
    weight = random_weight(scheme)
    size = weight.values.nbytes + (weight.scale.nbytes if scheme == "4 bits" else 0)
    count = STREAMED_BYTES // size
    copies = [pack_for_serving(replace(weight, values=weight.values.clone())) for _ in range(count)]
    one, many = replayed_products(1, copies), replayed_products(TOKENS, copies[:1])
    rounds = []
    for _ in range(ROUNDS):
        limits = measure_limits()
        flops = 2 * TOKENS * DEPTH * OUTPUTS / best_seconds(many, 50)
        read = count * size / best_seconds(one, 5)
        rounds.append((read, read / limits.bytes_read, flops, flops / limits.flops))
    read, of_bandwidth, flops, of_matmul = map(median, zip(*rounds, strict=True))
    print(f"{scheme:14}{read / 1e9:8.1f} GB/s {of_bandwidth:4.0%}{flops / 1e9:8.0f} GFLOP/s {of_matmul:4.0%}")
    return of_bandwidth >= GOALS[scheme][0] and of_matmul >= GOALS[scheme][1]


def report_split_product() -> None:
    weight = torch.randn(ROUTER_EXPERTS, ROUTER_DEPTH)
    products = (SplitProduct(weight), partial(reference_router_product, weight=weight))
    print(f"\nRouter product, {ROUTER_EXPERTS} x {ROUTER_DEPTH}: split, then torch's float32")
    for tokens in (1, 8, 32):
        x = torch.randn(tokens, ROUTER_DEPTH).bfloat16()
        exact = x.double() @ weight.double().T
        errors = " ".join(f"{(product(x) - exact).norm() / exact.norm():.1e}" for product in products)
        times = " ".join(f"{best_seconds(partial(product, x), 50) * 1e6:5.0f}" for product in products)
        print(f"{tokens:3} tokens   relative error {errors}   microseconds {times}")


def main() -> int:
    torch.manual_seed(0)
    choice = describe_choice()
    print(f"{choice.variant} kernels on {choice.threads} threads; {measure_limits()}\n")
    print(f"{f'{OUTPUTS} x {DEPTH}':14}{'1 token':>18}{'512 tokens':>21}")
    reached = [report_linear(scheme) for scheme in sys.argv[1:] or GOALS]
    report_split_product()
    return 0 if all(reached) else 1


if __name__ == "__main__":
    sys.exit(main())
