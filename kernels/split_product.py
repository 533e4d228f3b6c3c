"""A router's BF16 x float32 product, from two BF16 halves of the weight.

W is split once into high = bf16(W) and low = bf16(256 * (W - high)), and x @ W.T becomes
x @ high.T + x @ low.T / 256 with float32 sums. That keeps about 16 of the weight's 24 bits. It is opt-in.
"""

import torch
from torch import Tensor

from kiln.kernels.linear import Weight, linear, pack

_LOW_SCALE = 256
MAX_TOKENS = 32  # beyond this the doubled arithmetic costs more than the call into torch that it saves


class SplitProduct:
    def __init__(self, weight: Tensor) -> None:
        """`weight` is float32 [experts, K], and is kept for the calls that are not eligible."""
        self.weight = weight
        self.halves = pack(_split(weight))

    def reload(self, weight: Tensor) -> None:
        """Take new values, and leave every buffer at its address: recorded steps point at them."""
        if weight.shape != self.weight.shape:
            raise ValueError(f"the router's weight was {list(self.weight.shape)}, and cannot be {list(weight.shape)}")
        self.halves.panels.copy_(pack(_split(weight)).panels)
        self.weight.copy_(weight)

    @staticmethod
    def eligible(x: Tensor) -> bool:
        return x.is_cpu and x.dtype == torch.bfloat16 and x.ndim == 2 and x.shape[0] <= MAX_TOKENS

    def __call__(self, x: Tensor) -> Tensor:
        """[T, K] -> float32 [T, experts]."""
        if not self.eligible(x):
            return reference_router_product(x, self.weight)
        high, low = linear(x, self.halves, dtype=torch.float32).chunk(2, dim=1)
        return torch.add(high, low, alpha=1 / _LOW_SCALE)


def reference_router_product(x: Tensor, weight: Tensor) -> Tensor:
    return x.float() @ weight.T


def _split(weight: Tensor) -> Weight:
    if weight.dtype != torch.float32 or weight.ndim != 2:
        raise ValueError(f"the split takes a float32 matrix, not {weight.dtype} {list(weight.shape)}")
    high = weight.bfloat16()
    return Weight(torch.cat([high, ((weight - high.float()) * _LOW_SCALE).bfloat16()]))
