"""The ranges of the inputs whose channels tuning has shrunk or grown."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from kiln.core.quantization.groups import Group
from kiln.core.quantization.tuning.report import TuneReport

SAMPLED_ROWS = 1024  # their rounding averages out to a part in a thousand


def tuned_ranges(
    groups: list[Group], overrides: Mapping[str, Tensor], report: TuneReport, maxima: Mapping[str, Tensor]
) -> dict[tuple[str, str], float]:
    """By module and quantity. NaN where `maxima` lacks the ranges by channel, which cards do not record."""
    factored = {matrix.node for layer in report.layers for matrix in layer.matrices if matrix.factored_channels}
    ranges = {}
    for group in groups:
        if group.node in factored and f"{group.members[0]}.input_scale" in overrides:
            measured = _by_channel(group.node, maxima)
            largest = math.nan if measured is None else float((measured * _factors(group, overrides)).max())
            ranges[group.node, "input"] = largest
    return ranges


def _by_channel(node: str, maxima: Mapping[str, Tensor]) -> Tensor | None:
    experts, _, expert = node.partition(".w2_list.")
    if expert and f"{experts}/inner" in maxima:
        return maxima[f"{experts}/inner"][int(expert)]
    return maxima.get(f"{node}/input")


def _factors(group: Group, overrides: Mapping[str, Tensor]) -> Tensor:
    """Each column was divided by its channel's factor. The rows of up, in the second half, carry down's too."""
    member, rows = group.members[0], min(group.rows[0], sum(group.rows) // 2, SAMPLED_ROWS)
    source = group.read()[:rows].float()
    stored = overrides[f"{member}.weight"][:rows].float() * overrides[f"{member}.weight_scale"][:rows]
    overlap = (source * stored).sum(0)
    return torch.where(overlap > 0, source.square().sum(0) / overlap, 1)
