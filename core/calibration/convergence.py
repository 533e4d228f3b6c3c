"""How the activation scales converged as samples were added, and when they have settled."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.calibration.statistics import Statistics
from kiln.core.choices import Target
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS

# A scale holds four times the measured range, so a range that grows by less than this has moved none that matters.
HARMLESS_GROWTH = 1.5
EXPERT_TOKENS = 128  # with fewer, an expert's own range is not trusted
RARE_SHARE = 1 / 16  # of an even share of the tokens. Nobody waits for an expert that gets less


@dataclass(frozen=True)
class StopRule:
    """Stop after a round that moved at most `tolerance` of the target's scales."""

    target: Target
    tolerance: float


@dataclass(frozen=True)
class ConvergencePoint:
    samples: int
    final_share: float  # of the scales, that already had their final value
    growth: float  # the most that a range still grew afterwards, as a factor


def convergence_curve(statistics: Statistics, target: Target) -> list[ConvergencePoint]:
    """How near the scales were to their final values after each batch. They are aligned: others never stop moving."""
    ranges = torch.cat(list(statistics.history.values()), dim=1)  # [batches, scales]
    scales = _aligned_scales(ranges, target)
    # An expert's first token is a change, even if its scale is the smallest both before and after.
    final = (scales == scales[-1]) & ((ranges > 0) == (ranges[-1] > 0))
    growth = torch.where(ranges > 0, ranges[-1] / ranges, 1).amax(1)
    return [
        ConvergencePoint(samples, float(final[batch].double().mean()), float(growth[batch]))
        for batch, samples in enumerate(statistics.samples_after_batch)
    ]


def has_settled(statistics: Statistics, rule: StopRule, last_round: int) -> bool:
    """Whether the last `last_round` samples left the scales as they were, and the experts have seen enough."""
    if (before := statistics.samples - last_round) not in statistics.samples_after_batch:
        return False
    for counts in statistics.counts.values():
        if ((counts < EXPERT_TOKENS) & (counts >= RARE_SHARE * counts.double().mean())).any():
            return False
    rows = [statistics.samples_after_batch.index(before), -1]
    earlier, now = ranges = torch.cat([history[rows] for history in statistics.history.values()], dim=1)
    scales = _aligned_scales(ranges, rule.target)
    moved = (now > HARMLESS_GROWTH * earlier) & ((scales[0] != scales[1]) | (earlier == 0))
    return float(moved.double().mean()) <= rule.tolerance


def widen_rare_experts(statistics: Statistics) -> None:
    """After an early stop, give an expert that saw few tokens the widest range in its layer, as an idle one gets."""
    for key, counts in statistics.counts.items():
        inner = statistics.maxima[name := f"{key.removesuffix('/tokens')}/inner"].cpu()
        statistics.maxima[name] = torch.where((counts < EXPERT_TOKENS)[:, None], inner.max(), inner)


def _aligned_scales(ranges: Tensor, target: Target) -> Tensor:
    distinct, where = ranges.bfloat16().float().unique(return_inverse=True)
    rule = SCALE_METHODS["maxabs_hw"].activation_scale
    return torch.tensor([rule(value, DEVICES[target]) for value in distinct.tolist()])[where]


def plot_convergence(curve: list[ConvergencePoint], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True)
    samples = [point.samples for point in curve]
    upper.plot(samples, [100 * point.final_share for point in curve], marker=".")
    upper.set(title="Scales that already had their final value", ylabel="%")
    lower.plot(samples, [point.growth for point in curve], marker=".")
    lower.set(title="The most that a range still grew afterwards", ylabel="factor", xlabel="samples measured")
    lower.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in (upper, lower):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)
