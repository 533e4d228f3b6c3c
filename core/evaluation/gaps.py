"""A check that has no figure."""

from dataclasses import dataclass
from typing import Literal

from kiln.core.choices import Verdict

# Is the bundle faithful to its own source? Should it replace the champion?
Question = Literal["faithful", "replace"]


@dataclass(frozen=True)
class Gap:
    """A comparison that could not be made, or a fault that needs no figure."""

    name: str
    reason: str  # with what to do about it
    question: Question = "replace"  # a person may decide that one, but never the other
    verdict: Verdict = "inconclusive"
