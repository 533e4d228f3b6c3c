"""The gain of an RMS norm, and per-channel factors folded into it."""

from typing import Any

import torch
from torch import Tensor, nn


def norm_gain(norm: Any) -> Tensor:
    return norm.weight.float() + _offset(norm)


class NormFolding:
    def __init__(self, stored: Tensor, norm: nn.Module) -> None:
        self._stored, self._device = stored, next(norm.parameters()).device
        self._offset = _offset(norm)
        self._gain = stored.float() + self._offset

    def weight_with(self, factors: Tensor) -> Tensor:
        factors = factors.cpu()
        return torch.where(factors == 1, self._stored, (self._gain * factors - self._offset).to(self._stored.dtype))

    def nearest(self, factors: Tensor) -> Tensor:
        """The stored weight is rounded, and the columns must be divided by what it really applies."""
        applied = (self.weight_with(factors).float() + self._offset) / self._gain
        return torch.where((applied > 0) & applied.isfinite(), applied, 1).to(self._device)


def _offset(norm: Any) -> int:
    """0 where the gain is the weight, and 1 in Gemma, whose gain is one more."""
    return round(float((norm(torch.ones_like(norm.weight)[None])[0].float() - norm.weight.float()).median()))
