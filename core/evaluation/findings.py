"""All that the benchmarks found about a candidate. The gate, the report and the records are made from this."""

from dataclasses import dataclass, field

from kiln.core.evaluation.cases import CaseFigures
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.generation import Generation
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.suite import AgainstChampion, Comparison
from kiln.core.evaluation.task_scores import TaskFigure
from kiln.core.evaluation.under_load import UnderLoad
from kiln.core.numerics.intervals import Interval

FIXED, FRESH = "fixed", "fresh"  # the two held-out sets
EARLIER = "earlier"  # the fixed set, with the original's answers from the engine and settings that the champion had
WITH_IMAGES = {FIXED: "images", FRESH: "fresh_images"}  # the chats of each that have some
SET_NAMES = {FIXED: "held-out", FRESH: "fresh", EARLIER: "earlier engine"}
SET_NAMES |= {WITH_IMAGES[FIXED]: "with images", WITH_IMAGES[FRESH]: "fresh, with images"}


@dataclass
class Findings:
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # with the original, by held-out set
    against_champion: dict[str, AgainstChampion] = field(default_factory=dict)
    tasks: list[TaskFigure] = field(default_factory=list)
    speeds: dict[str, SpeedRecord] = field(default_factory=dict)  # original, candidate and champion
    slowdowns: dict[str, Interval] = field(default_factory=dict)  # by workload
    notes: list[str] = field(default_factory=list)  # how things were compared. What was not compared is a gap
    gaps: list[Gap] = field(default_factory=list)
    engine_errors: dict[str, float] = field(default_factory=dict)  # by part, in multiples of BF16's own rounding
    generation: dict[str, Generation] = field(default_factory=dict)  # in place of `comparisons`, without logprobs
    under_load: dict[str, UnderLoad] = field(default_factory=dict)  # the candidate beside itself
    cases: CaseFigures | None = None
    champion_tasks: list[TaskFigure] = field(default_factory=list)  # where the champion is another model
    samples: int = 0  # held-out rows that were judged, of the fixed set
    shared_prompt: int = 0  # tokens that precede every scored one
    has_spare_rows: bool = False  # the budget ended the drawing, and not the data
    is_speed_a_check: bool = False  # too short to be compared

    @property
    def timed(self) -> dict[str, SpeedRecord]:
        """The speeds that have figures."""
        return {role: record for role, record in self.speeds.items() if record.timed}
