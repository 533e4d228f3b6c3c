"""95% confidence intervals. Tokens of one sample are not independent, so the unit is the sample."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

CONFIDENCE = 0.95
UNBOUNDED = 1e9  # stands for infinity, which JSON cannot carry
_LOOKS = ContextVar("looks", default=1)


@contextmanager
def one_of(looks: int) -> Iterator[None]:
    """Widen the intervals of this block, so that all of that many looks at a growing sample hold together at 95%."""
    token = _LOOKS.set(looks)
    try:
        yield
    finally:
        _LOOKS.reset(token)


@dataclass(frozen=True)
class Interval:
    value: float
    low: float
    high: float

    def exp(self) -> "Interval":
        return Interval(*(math.exp(min(x, math.log(UNBOUNDED))) for x in (self.value, self.low, self.high)))

    def within(self, least: float, most: float) -> "Interval":
        return Interval(self.value, max(self.low, least), min(self.high, most))


def mean_interval(sums: ArrayLike, counts: ArrayLike) -> Interval:
    """The interval of sum(sums) / sum(counts), with one entry for each sample."""
    totals, sizes = np.asarray(sums, float), np.asarray(counts, float)
    mean, units = float(totals.sum() / sizes.sum()), len(totals)
    if units < 2:
        return _around(mean, UNBOUNDED)
    error = math.sqrt(((totals - mean * sizes) ** 2).sum() * units / (units - 1)) / sizes.sum()
    return _around(mean, _quantile(units - 1) * float(error))


def positive_interval(sums: ArrayLike, counts: ArrayLike) -> Interval:
    """`mean_interval` on a logarithmic scale, which suits a skewed quantity that cannot be negative."""
    mean = mean_interval(sums, counts)
    if mean.value <= 0:
        return Interval(0.0, 0.0, max(mean.high, 0.0))
    bounds = _around(math.log(mean.value), (mean.high - mean.value) / mean.value).exp()
    return Interval(mean.value, min(bounds.low, mean.value), max(bounds.high, mean.value))


def share_interval(hits: int, trials: int) -> Interval:
    """Wilson's interval for a share of independent trials. It keeps a width when all of them hit."""
    share, z = hits / trials, _quantile(UNBOUNDED)
    centre = (share + z * z / (2 * trials)) / (1 + z * z / trials)
    half = z * math.sqrt(share * (1 - share) / trials + (z / (2 * trials)) ** 2) / (1 + z * z / trials)
    return Interval(share, min(max(centre - half, 0.0), share), max(min(centre + half, 1.0), share))


def difference_interval(first: ArrayLike, second: ArrayLike) -> Interval:
    """Welch's interval of the first mean less the second, for independent series of at least two values."""
    a, b = np.asarray(first, float), np.asarray(second, float)
    parts = a.var(ddof=1) / len(a), b.var(ddof=1) / len(b)
    if not (variance := float(sum(parts))):
        return _around(float(a.mean() - b.mean()), 0.0)
    freedom = 1 / ((parts[0] / variance) ** 2 / (len(a) - 1) + (parts[1] / variance) ** 2 / (len(b) - 1))
    return _around(float(a.mean() - b.mean()), _quantile(freedom) * math.sqrt(variance))


def _quantile(freedom: float) -> float:
    return float(stdtrit(freedom, 1 - (1 - CONFIDENCE) / 2 / _LOOKS.get()))


def _around(value: float, half: float) -> Interval:
    return Interval(value, value - half, value + half)
