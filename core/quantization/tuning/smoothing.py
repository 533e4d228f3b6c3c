"""Smoothing scales for a matrix's input channels, which lessen the rounding of its activations or of its weights.

A channel is multiplied by its smoothing scale where it is produced, and the matrix's column is divided by it, so the
unrounded model does not change and serving does no more work.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.numerics.grid import through_fp8
from kiln.core.numerics.scale_rules import ACTIVATION_BACKOFF
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Activations, token_weights

LEADING_CHANNELS = 16  # beyond these, no single channel causes enough of the error
SEARCH_TOKENS = 4096
PLACES = 16  # tried within an octave
MOST_SHRUNK = 0.05  # the share of channels that may be shrunk to fit a smaller scale
LEAST_HEADROOM = 2.0  # for a channel that cannot be shrunk to Intel's headroom of 4
# In theory 1/4 is best, but a group's step follows its largest weight, and so grows faster than theory has it.
EQUALISING, MOST_EQUALISED = 0.15, 8


@dataclass(frozen=True)
class InputScaling:
    """The smoothing scales and the FP8 scale of a matrix's input."""

    smoothing: Tensor  # [K]
    scale: float | None  # None: each token gets its own

    def round(self, values: Tensor, limit: float) -> Tensor:
        """Round smoothed values to FP8, and return them in the original's units."""
        return through_fp8(values * self.smoothing, self.scale, limit).div_(self.smoothing)


def static_scaling(
    activations: Activations, ranges: Tensor, cost: Tensor, floors: Tensor, scale: float, scheme: Scheme
) -> InputScaling:
    """Choose smoothing scales and one static scale.

    `ranges` holds each channel's largest value, `cost` that of its squared error, `floors` its least smoothing.
    """
    values, weights = _sample(activations)
    scaling = _fit_range(ranges, float(values.square().mean(0).median().sqrt()), floors, scale, scheme)

    # FP8's relative step halves from the foot of an octave to its top. A steady channel can be held near the top.
    leading = _leading(values, weights, cost)
    places = torch.exp2(-torch.arange(PLACES, device=values.device) / PLACES)[:, None, None]
    channels = values[:, leading] * scaling.smoothing[leading]
    errors = through_fp8(channels * places, scaling.scale, scheme.device.fp8_max).div_(places).sub_(channels)
    choices = places[:, 0] * scaling.smoothing[leading]  # [places, leading]
    damage = errors.square_().mul_(weights).sum(1).masked_fill_(choices < floors[leading], torch.inf)
    smoothing = scaling.smoothing.clone()
    smoothing[leading] = choices.gather(0, damage.argmin(0, keepdim=True))[0]
    return InputScaling(smoothing, scaling.scale)


def dynamic_scaling(activations: Activations, cost: Tensor) -> InputScaling:
    """Smooth so that the costliest value is each token's largest, which sets its scale and so is exact."""
    leading = _leading(*_sample(activations), cost)
    smoothing = torch.ones_like(cost)
    smoothing[leading] = (cost[leading] / (cost.median() + 1e-30)).sqrt().clamp(0.25, 4)
    return InputScaling(smoothing, None)


def equalising(weight: Tensor, energy: Tensor) -> Tensor:
    """For weights that share their steps: enlarge the columns that are small or have large inputs, as AWQ does."""
    by_row = 1 / (torch.linalg.vector_norm(weight, dim=1).square() + 1e-30)
    sizes = sum(share @ rows.square() for share, rows in zip(by_row.split(1024), weight.split(1024), strict=True))
    smoothing = (sizes / energy + 1e-30) ** EQUALISING
    return (smoothing / smoothing.median()).clamp(1 / MOST_EQUALISED, MOST_EQUALISED)


def _fit_range(ranges: Tensor, typical: float, floors: Tensor, scale: float, scheme: Scheme) -> InputScaling:
    """Shrink the few huge channels, which are clipped or force a scale under which ordinary values underflow."""
    limit, peak = scheme.device.fp8_max, float(ranges.max())

    def smoothing_under(scale: float) -> Tensor:
        return torch.maximum(ACTIVATION_BACKOFF * limit * scale / (ranges + 1e-30), floors).clamp_max(1)

    for smaller in (scheme.method.activation_scale(peak / 2**halvings, scheme.device) for halvings in range(1, 10)):
        if scale <= 4 * typical:  # from here on, underflow adds under 1% to the squared error
            break
        smoothing = smoothing_under(smaller)
        crowded = float((smoothing < 1).float().mean()) > MOST_SHRUNK
        if crowded or float((smoothing * ranges).max()) * LEAST_HEADROOM > limit * smaller:
            break
        scale = min(scale, smaller)
    return InputScaling(smoothing_under(scale), scale)


def _sample(activations: Activations) -> tuple[Tensor, Tensor]:
    some = activations.thinned(SEARCH_TOKENS)
    values = some.values.float()
    return values, token_weights(values, some.emphasis)


def _leading(values: Tensor, weights: Tensor, cost: Tensor) -> Tensor:
    damage = (weights.T @ values.square())[0] * cost
    return damage.argsort(descending=True, stable=True)[:LEADING_CHANNELS]
