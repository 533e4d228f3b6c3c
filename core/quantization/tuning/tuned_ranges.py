"""The ranges of the inputs whose channels tuning has shrunk or grown."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from kiln.core.quantization.groups import Group
from kiln.core.quantization.ranges import Peaks
from kiln.core.quantization.tuning.report import TuneReport

SAMPLED_ROWS = 1024  # their rounding averages out to a part in a thousand


def tuned_ranges(
    groups: list[Group], overrides: Mapping[str, Tensor], report: TuneReport, channels: Mapping[str, Tensor]
) -> Peaks:
    """The new peak of each smoothed input. NaN where `channels` lacks it, as for recordings from cards."""
    smoothed = {matrix.name for layer in report.layers for matrix in layer.matrices if matrix.smoothed_channels}
    ranges = {}
    for group in groups:
        if group.name in smoothed and f"{group.members[0]}.input_scale" in overrides:
            measured = channels.get(group.name)
            largest = math.nan if measured is None else float((measured * _smoothing(group, overrides)).max())
            ranges[group.name, "input"] = largest
    return ranges


def _smoothing(group: Group, overrides: Mapping[str, Tensor]) -> Tensor:
    """Recover the smoothing scales that divided each column. Up's rows, in the second half, carry down's too."""
    member, rows = group.members[0], min(group.rows[0], sum(group.rows) // 2, SAMPLED_ROWS)
    source = group.read()[:rows].float()
    stored = overrides[f"{member}.weight"][:rows].float() * overrides[f"{member}.weight_scale"][:rows]
    overlap = (source * stored).sum(0)
    return torch.where(overlap > 0, source.square().sum(0) / overlap, 1)
