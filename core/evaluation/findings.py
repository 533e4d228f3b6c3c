"""All that the benchmarks found about a candidate. The gate, the report and the records are made from this."""

from dataclasses import dataclass, field

from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.suite import AgainstChampion, Comparison
from kiln.core.evaluation.task_scores import TaskFigure
from kiln.core.numerics.intervals import Interval

FIXED, FRESH = "fixed", "fresh"  # the two held-out sets
EARLIER = "earlier"  # the fixed set, with the original's answers from the engine and settings that the champion had


@dataclass
class Findings:
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # with the original, by held-out set
    against_champion: dict[str, AgainstChampion] = field(default_factory=dict)
    tasks: list[TaskFigure] = field(default_factory=list)
    speeds: dict[str, SpeedRecord] = field(default_factory=dict)  # original, candidate and champion
    slowdowns: dict[str, Interval] = field(default_factory=dict)  # by workload
    notes: list[str] = field(default_factory=list)  # what was not judged, and why; how speed was compared
