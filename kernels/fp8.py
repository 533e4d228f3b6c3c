"""Rounding to FP8 (E4M3) as a Gaudi does it.

A scale always means `real = fp8 * scale`. Gaudi 2 reserves the codes above 240, and torch's own cast would turn 250
into 256, so the clamp comes first.
"""

import torch
from torch import Tensor

from kiln.kernels.launch import as_rows, launch

FP8 = torch.float8_e4m3fn
LIMITS = {"gaudi2": 240.0, "gaudi3": 448.0}


def to_fp8(x: Tensor, scale: Tensor | float, limit: float) -> Tensor:
    """Multiply by 1/scale in float32, clamp to +-limit (240 or 448), round to nearest even. NaN stays NaN.

    `scale` is one value, or one per row: [..., N, 1] for x of [..., N, K]. Any other shape that broadcasts, and any
    device but the CPU, takes the reference.
    """
    if limit not in LIMITS.values():
        raise ValueError(f"limit must be 240 or 448, not {limit}")
    scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    single = scale.numel() == 1 and scale.ndim <= x.ndim
    if not x.is_cpu or not (single or scale.shape == (*x.shape[:-1], 1)):
        return reference_to_fp8(x, scale, limit)
    rows = as_rows(x if x.dtype == torch.bfloat16 else x.float())
    out = torch.empty(rows.shape, dtype=FP8, device="cpu")
    launch("to_fp8", out, rows, scale.flatten().contiguous(), limit)
    return out.view(x.shape)


def reference_to_fp8(x: Tensor, scale: Tensor | float, limit: float) -> Tensor:
    inverse = 1 / torch.as_tensor(scale, dtype=torch.float32, device=x.device)
    return (x.float() * inverse).clamp(-limit, limit).to(FP8)


def rounded_rows(x: Tensor, scale: float | None, limit: float) -> Tensor:
    """What FP8 leaves of BF16 or float32 values on the CPU, in their own type. Without a scale, each row gets one."""
    out = torch.empty(x.shape, dtype=x.dtype, device="cpu")
    launch("through_fp8", as_rows(out), as_rows(x), scale or 0, limit)
    return out
