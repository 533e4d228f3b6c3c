"""How the activation scales moved as samples were added."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.calibration.statistics import Statistics
from kiln.core.choices import Target
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS


@dataclass(frozen=True)
class SettlingPoint:
    samples: int
    final_share: float  # of the scales, that already had their final value
    growth: float  # the most that a range still grew afterwards, as a factor


def settling_curve(statistics: Statistics, target: Target) -> list[SettlingPoint]:
    """One point per batch. Scales are the target's aligned ones: an unrounded scale never stops moving."""
    ranges = torch.cat(list(statistics.history.values()), dim=1)  # [batches, scales]
    scales = _aligned_scales(ranges, target)
    # An expert's first token settles nothing, even if its scale is the smallest both before and after.
    final = (scales == scales[-1]) & ((ranges > 0) == (ranges[-1] > 0))
    growth = torch.where(ranges > 0, ranges[-1] / ranges, 1).amax(1)
    return [
        SettlingPoint(samples, float(final[batch].double().mean()), float(growth[batch]))
        for batch, samples in enumerate(statistics.samples_after_batch)
    ]


def share_moved_since(statistics: Statistics, target: Target, samples: int) -> float:
    """The share of scales that differ from what the first `samples` samples gave."""
    return 1 - next(point.final_share for point in settling_curve(statistics, target) if point.samples == samples)


def _aligned_scales(ranges: Tensor, target: Target) -> Tensor:
    distinct, where = ranges.bfloat16().float().unique(return_inverse=True)
    rule = SCALE_METHODS["maxabs_hw"].activation_scale
    return torch.tensor([rule(value, DEVICES[target]) for value in distinct.tolist()])[where]
