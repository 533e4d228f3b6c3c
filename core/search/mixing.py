"""Choose a form for each part of a model, by what a byte buys there."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kiln.core.choices import WeightFormatName

Form = WeightFormatName | None  # None is BF16
Unit = tuple[str, ...]  # modules that are tuned together, and so take one form


@dataclass(frozen=True)
class Option:
    form: Form
    size: float  # bytes
    kl: float  # estimated


def mix(options: Mapping[Unit, Sequence[Option]], most_bytes: float, enough_kl: float) -> dict[Unit, Option]:
    """Start from the smallest, and take the steps that remove the most KL for each byte, as far as they fit.

    Each unit's options come smallest first.
    """
    chosen = {unit: own[0] for unit, own in options.items()}
    size, kl = (sum(getattr(one, field) for one in chosen.values()) for field in ("size", "kl"))
    following = {(unit, low): high for unit, own in options.items() for low, high in pairwise(own)}
    steps: list[tuple[float, Unit]] = []

    def offer(unit: Unit) -> None:
        if (high := following.get((unit, low := chosen[unit]))) and high.kl < low.kl:
            heapq.heappush(steps, ((high.kl - low.kl) / (high.size - low.size), unit))

    for unit in options:
        offer(unit)
    while steps and kl > enough_kl:
        unit = heapq.heappop(steps)[1]
        low, high = chosen[unit], following[unit, chosen[unit]]
        if size + high.size - low.size <= most_bytes:
            chosen[unit], size, kl = high, size + high.size - low.size, kl + high.kl - low.kl
            offer(unit)
    return chosen
