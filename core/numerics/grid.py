"""The E4M3 grid in float32 arithmetic, which every device has. A Gaudi 2 cannot cast to the codes of a Gaudi 3."""

import torch
from torch import Tensor

from kiln.kernels.fp8 import rounded_rows

SMALLEST_NORMAL = 2.0**-6
_EXPONENT_BITS = 0x7F800000


def snap(values: Tensor, limit: float) -> Tensor:
    """float32 -> the nearest FP8 value within +-limit, ties to even."""
    values = values.clamp(-limit, limit)
    binade = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    step = binade.clamp_min_(SMALLEST_NORMAL).mul_(2.0**-3)
    return values.div_(step).round_().mul_(step)


def through_fp8(values: Tensor, scale: Tensor | float | None, limit: float) -> Tensor:
    """What is left of `values` in FP8. Without a scale, each row gets the one that vLLM gives a token."""
    values = values.float()
    if values.is_cpu and not (isinstance(scale, Tensor) or values.requires_grad):
        return rounded_rows(values, scale, limit)
    if scale is None:
        scale = (values.abs().amax(-1, keepdim=True) + 1e-8) / limit
    return snap(values * (1 / scale), limit).mul_(scale)


def as_served(values: Tensor, scale: float | None, limit: float) -> Tensor:
    """`through_fp8` in the values' own type."""
    return rounded_rows(values, scale, limit) if values.is_cpu else through_fp8(values, scale, limit).to(values.dtype)
