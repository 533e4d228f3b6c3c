"""Whether traffic has drifted: its fit to a bundle, beside that of the text that the bundle was calibrated on."""

from dataclasses import astuple, dataclass

import numpy as np

from kiln.core.drift.fit import Fit, Tally
from kiln.core.recipe import Schedule
from kiln.core.table import Table


@dataclass(frozen=True)
class LayerDrift:
    """The figures of a layer's worst module. None where there is no baseline."""

    layer: int
    clip_share: float | None
    underflow_share: float | None
    headroom: float | None
    range_growth: float | None
    expert_shift: float | None  # the share of routed tokens that would have to move to restore the earlier loads
    channel_shift: float | None = None  # the same, for the sizes of values over channels


@dataclass(frozen=True)
class Drift:
    samples: int
    layers: list[LayerDrift]
    reasons: list[str]  # the limits that were passed
    notes: list[str]


def judge_drift(fresh: Fit, calibrated: Fit | None, limits: Schedule, *, is_tuned: bool = True) -> Drift:
    """Compare a fit with its baseline. Some modules clip on any text, and calibrating again mends only what is new.

    Tuned weights are rounded for the channels that their text used. Plain rounding is the same for any.
    """
    before = calibrated.modules if calibrated else {}
    clipping = {name: now.clip_share - before.get(name, Tally(0)).clip_share for name, now in fresh.modules.items()}
    underflow = {name: fresh.modules[name].underflow_share - then.underflow_share for name, then in before.items()}
    growth = {name: then.headroom / fresh.modules[name].headroom for name, then in before.items()}
    loads = calibrated.expert_tokens if calibrated else {}
    shifts = {layer: _shift(fresh.expert_tokens[layer], then) for layer, then in loads.items()}
    used = calibrated.channel_loads if calibrated else {}
    moves = {layer: _shift(fresh.channel_loads[layer], then) for layer, then in used.items() if any(then)}
    mean_move = {"the mean layer": float(np.mean([*moves.values()]))} if moves and is_tuned else {}

    reasons = [
        _worst(clipping, limits.max_clip_share, "{:.3g} of the values at {} newly clip"),
        _worst(underflow, limits.max_underflow_share, "{:.3g} of the values at {} newly round to zero"),
        _worst(growth, limits.max_range_growth, "values are {:.3g} times as large as in calibration at {}"),
        _worst(
            {f"layer {at}": shift for at, shift in shifts.items()},
            limits.max_expert_shift,
            "{:.3g} of the experts' load has moved in {}",
        ),
        _worst(mean_move, limits.max_channel_shift, "{:.3g} of the activations have moved to other channels in {}"),
    ]
    layers = []
    for index in sorted({tally.layer for tally in fresh.modules.values()} | fresh.channel_loads.keys()):
        own = {name: tally for name, tally in fresh.modules.items() if tally.layer == index}
        layers.append(
            LayerDrift(
                index,
                clip_share=max((tally.clip_share for tally in own.values()), default=None),
                underflow_share=max((tally.underflow_share for tally in own.values()), default=None),
                headroom=min((tally.headroom for tally in own.values()), default=None),
                range_growth=max((growth[name] for name in own if name in growth), default=None),
                expert_shift=shifts.get(index),
                channel_shift=moves.get(index),
            )
        )
    notes = [] if fresh.modules else ["The bundle has no static activation scales, so none can drift."]
    if not calibrated:
        notes.append("The text that the bundle was calibrated on is not here, so only clipping was measured.")
    return Drift(fresh.samples, layers, [reason for reason in reasons if reason], notes)


def drift_table(drift: Drift, limits: Schedule) -> Table:
    rows = [[str(row.layer), *("" if x is None else f"{x:.3g}" for x in astuple(row)[1:])] for row in drift.layers]
    columns = [
        "Layer",
        "Share clipped",
        "Share underflowed",
        "Headroom",
        "Range growth",
        "Expert shift",
        "Channel shift",
    ]
    bounds = [
        "Limit",
        f"{limits.max_clip_share:g} more than before",
        f"{limits.max_underflow_share:g} more than before",
        "",
        f"{limits.max_range_growth:g}",
        f"{limits.max_expert_shift:g}",
        f"{limits.max_channel_shift:g} in the mean",
    ]
    return Table(f"Each layer's worst module, over {drift.samples} requests", columns, [bounds, *rows])


def _shift(now: list[int], then: list[int]) -> float:
    return float(np.abs(np.divide(now, sum(now)) - np.divide(then, sum(then))).sum() / 2)


def _worst(figures: dict[str, float], limit: float, sentence: str) -> str | None:
    beyond = {name: figure for name, figure in figures.items() if figure > limit}
    if not beyond:
        return None
    name = max(beyond, key=beyond.__getitem__)
    others = f"; {len(beyond) - 1} more pass it too" if len(beyond) > 1 else ""
    return f"{sentence.format(beyond[name], name)} (the limit is {limit:g}{others})"
