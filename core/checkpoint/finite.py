"""Stop at a weight that holds NaN or infinity, and name it."""

import torch
from torch import Tensor

from kiln.core.errors import InputError

_CHECKED = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def finite(values: Tensor, name: str) -> Tensor:
    """Return `values` if they are finite. They are the tensor `name`, or its maxima."""
    # The extremes show either fault, without a temporary as large as the tensor.
    if values.dtype in _CHECKED and values.numel() and not torch.stack(torch.aminmax(values)).isfinite().all():
        raise InputError(f"{name} holds NaN or infinity. The checkpoint is damaged: fetch it again.")
    return values
