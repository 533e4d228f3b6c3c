"""INC's 13 scale methods as a table. torch is loaded only when a tensor is passed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kiln.core.choices import ScaleMethodName
from kiln.core.numerics.devices import DeviceProfile
from kiln.core.numerics.scale_rules import ACTIVATION_BACKOFF, FIXED_ROUNDINGS, WEIGHT_BACKOFF, Rounding, scale_for

if TYPE_CHECKING:
    from torch import Tensor

_POW2_CANDIDATES = tuple(2.0**exponent for exponent in range(-10, 10))


@dataclass(frozen=True)
class ScaleMethod:
    activation: Rounding  # of static scales; under a dynamic method only the KV cache has those
    weight: Rounding
    per_row: bool = False  # one weight scale for each output channel
    search: bool = False  # weight scales minimise the rounding error
    dynamic: bool = False  # each token gets its scale at run time

    @property
    def fixed(self) -> bool:
        """Whether every scale is the same constant."""
        return self.weight in FIXED_ROUNDINGS

    @property
    def follows_from_measurements(self) -> bool:
        """Whether INC keeps a scale file for this method, and the recorded maxima are enough to write it."""
        return not (self.fixed or self.dynamic or self.per_row or self.search)

    def activation_scale(self, maxabs: float, device: DeviceProfile) -> float:
        return scale_for(maxabs, self.activation, ACTIVATION_BACKOFF, device)

    def weight_scale_from_maxabs(self, maxabs: float, device: DeviceProfile) -> float:
        """The scale of a tensor (or row) with this largest magnitude, before any search."""
        return scale_for(maxabs, self.weight, WEIGHT_BACKOFF, device)

    def weight_scale(self, weight: Tensor, device: DeviceProfile) -> Tensor:
        """A weight's scale: [N, K] -> float32 [1], or [N, 1] when `per_row`. Pass a fused group as one tensor."""
        import torch

        from kiln.core.numerics import tensor_scales

        weight = weight.detach()
        if self.per_row and self.search:
            return tensor_scales.search_row_scales(weight, device)
        if self.per_row:
            return tensor_scales.row_scales(weight, device)
        if self.search:
            # INC's order, which decides ties.
            candidates = device.aligned_scales[::-1] if self.weight == "hw_aligned" else _POW2_CANDIDATES
            scale = tensor_scales.search_tensor_scale(weight, candidates, device)
        else:
            scale = self.weight_scale_from_maxabs(tensor_scales.tensor_maxabs(weight), device)
        return torch.tensor([scale], dtype=torch.float32, device=weight.device)


SCALE_METHODS: dict[ScaleMethodName, ScaleMethod] = {
    "unit_scale": ScaleMethod("scale_unit", "scale_unit"),
    "hw_aligned_single_scale": ScaleMethod("hw_aligned_fixed", "hw_aligned_fixed"),
    "maxabs_hw": ScaleMethod("hw_aligned", "hw_aligned"),
    "maxabs_pow2": ScaleMethod("pow2", "pow2"),
    "maxabs_arbitrary": ScaleMethod("identity", "identity"),
    "maxabs_hw_opt_weight": ScaleMethod("hw_aligned", "hw_aligned", search=True),
    "maxabs_pow2_opt_weight": ScaleMethod("pow2", "pow2", search=True),
    "act_maxabs_hw_weights_pcs_maxabs_pow2": ScaleMethod("hw_aligned", "pow2", per_row=True),
    "act_maxabs_pow2_weights_pcs_maxabs_pow2": ScaleMethod("pow2", "pow2", per_row=True),
    "act_maxabs_hw_weights_pcs_opt_pow2": ScaleMethod("hw_aligned", "pow2", per_row=True, search=True),
    "act_maxabs_pow2_weights_pcs_opt_pow2": ScaleMethod("pow2", "pow2", per_row=True, search=True),
    "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw": ScaleMethod("hw_aligned", "hw_aligned", dynamic=True),
    "maxabs_pcs_pow2": ScaleMethod("hw_aligned", "pow2", per_row=True, dynamic=True),
}
