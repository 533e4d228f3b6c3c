"""The samples that a run has drawn, to calibrate on and to be judged on."""

from dataclasses import dataclass

from kiln.core.bundle.manifest import TextRecord
from kiln.core.data.samples import Samples
from kiln.core.data.sources import Source
from kiln.core.evaluation.gaps import Gap


@dataclass(frozen=True)
class Datasets:
    """A run's samples. Each set is None where the plan has no source for it."""

    calibration: Samples | None
    evaluation: Samples | None
    fresh: Samples | None = None
    texts: TextRecord | None = None  # of the calibration, whether it was drawn now or by the run that made the bundle
    longest: int = 0  # tokens in the longest row of any of the user's sources
    gaps: tuple[Gap, ...] = ()  # what the gate should have had, and has not
    evaluation_source: Source | None = None
    search: Samples | None = None  # on which the preset auto chooses. The gate sees none of these
