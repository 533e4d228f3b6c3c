"""The emulated card: its generation, its memory and its FP8. The launch names them in the environment."""

import os
from typing import NoReturn

import torch
from torch import Tensor

GENERATION = os.environ.get("KILN_EMULATED_CARD", "gaudi2")
CACHE_BYTES = int(os.environ.get("KILN_EMULATED_BYTES", 1 << 30))  # what it calls free, and so the KV cache's size
FP8, FP8_MAX = torch.float8_e4m3fn, {"gaudi2": 240.0, "gaudi3": 448.0}[GENERATION]


def lacks(what: str) -> NoReturn:
    raise NotImplementedError(f"Kiln's CPU bridge lacks {what}. Use --backend cpu, or a Gaudi.")


def encode(values: Tensor) -> Tensor:
    """Round to the nearest code, saturating."""
    return values.float().clamp(-FP8_MAX, FP8_MAX).to(FP8)


def decode(codes: Tensor) -> Tensor:
    if codes.dtype != FP8:
        lacks(f"an FP8 operator for {codes.dtype}")
    # Moved into a float16, a code's bits mean its value over 256. That is several times faster than torch's cast.
    values = ((codes.view(torch.int8).short() << 7) & ~0x4000).view(torch.float16).float().mul_(256)
    return values.masked_fill_(values.abs() > FP8_MAX, torch.nan)  # a Gaudi 2 reads the codes above 240 as no number


def decode_weight(codes: Tensor) -> Tensor:
    """Decode a tensor that never changes, once: that costs more than a step's product. BF16 holds it exactly."""
    if "decoded" not in vars(codes):
        vars(codes)["decoded"] = decode(codes).bfloat16()
    return vars(codes)["decoded"].float()
