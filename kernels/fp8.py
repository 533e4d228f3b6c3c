"""Rounding to FP8 (E4M3) as a Gaudi does it."""

import torch
from torch import Tensor


def to_fp8(x: Tensor, scale: Tensor | float, limit: float) -> Tensor:
    """Multiply by 1/scale in float32, clamp to +-limit, round to nearest even."""
    inverse = 1 / torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    return (x.float() * inverse).clamp(-limit, limit).to(torch.float8_e4m3fn)
