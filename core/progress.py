"""How long-running functions say where they are, without knowing who listens."""

import math
import time
from collections.abc import Callable

Progress = Callable[[float, int, str], None]  # done, total, what is being counted
LEAST_SECONDS = 5  # of work, before its pace is trusted


def no_progress(done: float, total: int, unit: str) -> None:
    """The default listener."""


def within(progress: Progress, step: int, total: int, unit: str) -> Callable[[float], None]:
    """What reports the share of one step that is done."""
    return lambda share: progress(step + share, total, unit)


class Pace:
    """Puts progress into words, with the time left. It counts from the first report, since work may be resumed."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._counted = clock, (0, "")
        self._first = (0.0, 0.0)  # when, and how much was done

    def describe(self, done: float, total: int, unit: str) -> str:
        if not total:
            return unit
        if (total, unit) != self._counted or done < self._first[1]:
            self._counted, self._first = (total, unit), (self._clock(), done)
        seconds, advance = self._clock() - self._first[0], done - self._first[1]
        text = f"{math.floor(10 * done) / 10:.10g}/{total} {unit}"
        if seconds < LEAST_SECONDS or not advance or done >= total:
            return text
        return f"{text}, about {duration(seconds / advance * (total - done))} left"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
