"""The observer behind every activation scale: one pass, with no temporary the size of its input."""

import torch
from torch import Tensor

from kiln.kernels.launch import as_rows, launch


def column_maxabs(x: Tensor) -> Tensor:
    """[T, K] -> float32 [K]. A NaN anywhere in a column makes that column NaN; no rows give zeros."""
    if x.ndim != 2:
        raise ValueError(f"x must be [tokens, columns], not {list(x.shape)}")
    if not x.is_cpu or x.dtype not in (torch.bfloat16, torch.float32):
        return reference_column_maxabs(x)
    out = torch.empty(x.shape[1], dtype=torch.float32, device="cpu")
    launch("column_maxabs", out, as_rows(x))
    return out


def reference_column_maxabs(x: Tensor) -> Tensor:
    return x.abs().amax(dim=0).float() if len(x) else x.new_zeros(x.shape[1], dtype=torch.float32)
