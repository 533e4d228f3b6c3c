"""The gain of a norm, and smoothing scales folded into it."""

from typing import Any

import torch
from torch import Tensor, nn


def norm_gain(norm: Any) -> Tensor | int:
    return 1 if getattr(norm, "weight", None) is None else norm.weight.float() + _offset(norm)


class NormFolding:
    def __init__(self, stored: Tensor, norm: nn.Module) -> None:
        self._stored, self._device = stored, next(norm.parameters()).device
        self._offset = _offset(norm)
        self._gain = stored.float() + self._offset

    def weight_with(self, smoothing: Tensor) -> Tensor:
        smoothing = smoothing.cpu()
        return torch.where(smoothing == 1, self._stored, (self._gain * smoothing - self._offset).to(self._stored.dtype))

    def nearest(self, smoothing: Tensor) -> Tensor:
        """The smoothing scales that the norm really applies, once its stored weight is rounded."""
        applied = (self.weight_with(smoothing).float() + self._offset) / self._gain
        return torch.where((applied > 0) & applied.isfinite(), applied, 1).to(self._device)


def _offset(norm: Any) -> int:
    """What a norm adds to its weight to get its gain: 1 in Gemma, and otherwise 0."""
    signs = (torch.arange(len(norm.weight)) % 2 * 2 - 1).to(norm.weight)[None]  # a mean of 0, and a variance of 1
    gain = (norm(signs).float() - norm(-signs).float()) * signs / 2  # without any bias
    return int(abs(float((gain[0] - norm.weight.float()).median()) - 1) < 0.5)
