"""How much slower a candidate is than the champion, and how far noise could explain it."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kiln.core.evaluation.speed import Timed
from kiln.core.numerics.intervals import Interval, difference_interval, mean_interval

# Two boots of one server differ by about this much, which repeats within a boot cannot show.
BETWEEN_BOOTS = math.log(1.02)


@dataclass(frozen=True)
class SpeedRecord:
    """A server's speed, with all that decides whether another's can be set beside it."""

    backend: str
    software: str
    hardware: str
    settings: dict[str, Any]
    timed: list[Timed]
    boot_s: float | None = None  # from the start of the process to its first answer
    engine_warm_up_s: float | None = None  # the part of that which the engine's log calls warm-up
    warm_up_s: float = 0.0  # of the untimed requests
    machine_s: list[float] = field(default_factory=list)  # `time_machine` between repeats, where a CPU serves


def why_not_comparable(
    candidate: SpeedRecord, champion: SpeedRecord, called: tuple[str, str] = ("the candidate", "the champion")
) -> str | None:
    """What keeps two records from being compared, if anything. Other software does not: that is what is judged."""
    if (candidate.backend, candidate.hardware) != (champion.backend, champion.hardware):
        return f"{called[1]} was timed on {champion.hardware}, and {called[0]} on {candidate.hardware}"
    names = sorted({*candidate.settings, *champion.settings})
    if differing := [name for name in names if candidate.settings.get(name) != champion.settings.get(name)]:
        return f"{called[1]} was served with another {', '.join(differing)}"
    if [timed.load for timed in candidate.timed] != [timed.load for timed in champion.timed]:
        return f"{called[1]} was timed under other loads"
    return None


def slowdowns_from_records(candidate: SpeedRecord, champion: SpeedRecord) -> dict[str, Interval]:
    """Slowdowns by workload, from records of different times. Intervals cover any change in the machine's speed."""
    drift = 0.0
    if candidate.machine_s and champion.machine_s:
        drift = math.log(np.median(candidate.machine_s) / np.median(champion.machine_s))
    ours, theirs = _log_speeds(candidate.timed), _log_speeds(champion.timed)
    return {name: _with_margins(difference_interval(theirs[name], ours[name]), drift) for name in ours}


def slowdowns_side_by_side(candidate: list[Timed], champion: list[Timed]) -> dict[str, Interval]:
    """Slowdowns by workload, from repeats that took turns and so come in pairs."""
    ours, theirs = _log_speeds(candidate), _log_speeds(champion)
    return {
        name: _with_margins(mean_interval(theirs[name] - ours[name], np.ones(len(ours[name]))), 0.0) for name in ours
    }


def time_machine() -> float:
    """Seconds for a fixed piece of work like serving: matrix products, and reading memory, on all cores."""
    import torch

    tokens, weight, memory = torch.ones(512, 512), torch.ones(512, 1024), torch.ones(1 << 24)
    tokens @ weight  # wakes the threads
    start = time.perf_counter()
    for _ in range(16):
        tokens @ weight
        memory.sum()
    return time.perf_counter() - start


def _log_speeds(timed: list[Timed]) -> dict[str, NDArray[np.float64]]:
    """The log of throughput by workload, for each repeat: the mean over its concurrencies."""
    names = dict.fromkeys(one.load.workload for one in timed)
    return {name: np.log([one.by_repeat for one in timed if one.load.workload == name]).mean(0) for name in names}


def _with_margins(logs: Interval, drift: float) -> Interval:
    low, high = logs.low - max(drift, 0) - BETWEEN_BOOTS, logs.high - min(drift, 0) + BETWEEN_BOOTS
    return Interval(logs.value, low, high).exp()
