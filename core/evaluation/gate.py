"""Decide whether a candidate may be promoted."""

from dataclasses import dataclass
from typing import Literal

from kiln.core.evaluation.quality import Quality
from kiln.core.recipe import Gate

Verdict = Literal["pass", "fail"]


@dataclass(frozen=True)
class Check:
    name: str
    figure: float
    bound: Literal["at most", "at least"]
    limit: float

    @property
    def passed(self) -> bool:
        """Written so that NaN fails."""
        return self.figure <= self.limit if self.bound == "at most" else self.figure >= self.limit

    @property
    def reason(self) -> str:
        wording = "and had to be" if self.passed else "but must be"
        return f"{self.name} is {self.figure:.4g}, {wording} {self.bound} {self.limit:g}"


@dataclass(frozen=True)
class Decision:
    checks: tuple[Check, ...]

    @property
    def verdict(self) -> Verdict:
        return "pass" if all(check.passed for check in self.checks) else "fail"

    @property
    def reasons(self) -> list[str]:
        """Of a failure, the limits that were broken; of a pass, all that were kept."""
        return [check.reason for check in self.checks if check.passed == (self.verdict == "pass")]


def decide(quality: Quality, limits: Gate) -> Decision:
    return Decision(
        (
            Check("perplexity ratio", quality.perplexity_ratio, "at most", limits.max_perplexity_ratio),
            Check("top-1 agreement", quality.top1_agreement, "at least", limits.min_top1_agreement),
        )
    )
