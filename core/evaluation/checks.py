"""A check, and the decision that all checks make together."""

import math
from dataclasses import dataclass
from typing import Literal

from kiln.core.bundle.manifest import CheckRecord
from kiln.core.choices import Verdict
from kiln.core.evaluation.gaps import Gap, Question
from kiln.core.numerics.intervals import UNBOUNDED

Bound = Literal["at most", "at least"]
Subject = Literal[
    "prompts", "length", "decoding", "generation", "load", "champion", "task", "cases", "speed", "scales", "engine"
]
SAMPLED: tuple[Subject, ...] = ("prompts", "length", "decoding", "generation", "load", "champion")  # by held-out rows
SEVERITY: dict[Verdict, int] = {"pass": 0, "inconclusive": 1, "fail": 2}
FAULTS = {"engine": "this engine computes this model wrongly", "load": "the server is wrong under load"}


@dataclass(frozen=True)
class Check:
    name: str
    figure: float
    bound: Bound
    limit: float
    interval: tuple[float, float] | None = None
    subject: Subject = "prompts"
    rules_out: float | None = None  # what the interval must exclude for a pass, if not the limit itself
    key: str = ""  # of the recipe, which sets the limit
    ideal: float = 0  # the figure of a perfect copy
    question: Question = "faithful"
    detail: str = ""

    @property
    def verdict(self) -> Verdict:
        sign = 1 if self.bound == "at most" else -1
        best, worst = sorted(sign * end for end in self.interval or (self.figure, self.figure))
        if math.isnan(self.figure) or not best <= sign * self.limit:  # so written that a NaN interval fails too
            return "fail"
        excluded = self.limit if self.rules_out is None else self.rules_out
        return "pass" if sign * self.figure <= sign * self.limit and worst <= sign * excluded else "inconclusive"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def has_interval(self) -> bool:
        return bool(self.interval and not self.interval[1] >= UNBOUNDED / 2 > self.figure)

    @property
    def interval_text(self) -> str:
        if not self.interval:
            return ""
        return "{:.4g} to {:.4g}".format(*self.interval) if self.has_interval else "too few samples for an interval"

    @property
    def reason(self) -> str:
        wording = {"pass": "and had to be", "fail": "but must be", "inconclusive": "which does not show it to be"}
        figure = f"{self.figure:.4g} ({self.interval_text})" if self.interval else f"{self.figure:.4g}"
        reason = f"{self.name} is {figure}, {wording[self.verdict]} {self.bound} {self.limit:.4g}"
        if not self.passed:
            reason += f" ({self.key})" * bool(self.key) + f": {self.detail}" * bool(self.detail)
        return f"{FAULTS[self.subject]}: {reason}" if self.subject in FAULTS and self.verdict == "fail" else reason

    @property
    def growth_needed(self) -> float:
        """How many times as many samples would take its interval clear of the limit, if the figure stayed."""
        low, high = self.interval or (self.figure, self.figure)
        is_within = (self.figure <= self.limit) == (self.bound == "at most")
        bar = self.rules_out if is_within and self.rules_out is not None else self.limit
        reach = high - self.figure if bar > self.figure else self.figure - low
        return (reach / max(abs(bar - self.figure), 1e-9)) ** 2


@dataclass(frozen=True)
class Decision:
    checks: tuple[Check, ...]
    gaps: tuple[Gap, ...] = ()
    causes: tuple[str, ...] = ()  # of a verdict other than pass, as far as they were found

    @property
    def verdict(self) -> Verdict:
        return _worst([*self.checks, *self.gaps], "pass" if self.checks else "inconclusive")

    def answer(self, question: Question) -> Verdict:
        """The verdict of that question's own checks alone."""
        is_unjudged = question == "faithful" and not any(check.question == question for check in self.checks)
        own = [one for one in self._all if one.question == question]
        return _worst(own, "inconclusive" if is_unjudged else "pass")

    @property
    def waits(self) -> bool:
        """Whether it is faithful, and only a person can say that it should replace the champion."""
        return bool(self.gaps) and (self.answer("faithful"), self.answer("replace")) == ("pass", "inconclusive")

    @property
    def unsettled(self) -> list[Check]:
        """The inconclusive checks that more held-out rows would narrow."""
        return [check for check in self.checks if check.verdict == "inconclusive" and check.subject in SAMPLED]

    @property
    def wants_samples(self) -> bool:
        return self.verdict != "fail" and bool(self.unsettled)

    @property
    def records(self) -> tuple[CheckRecord, ...]:
        """Every check as plain data. JSON has no NaN and no infinity, so those are None."""

        def number(value: float | None) -> float | None:
            return value if value is not None and abs(value) < UNBOUNDED / 2 else None

        rows = []
        for one in self.checks:
            value, low, high = map(number, (one.figure, *(one.interval or (None, None))))
            rows.append(CheckRecord(one.name, value, low, high, one.limit, one.verdict, one.bound, one.key or None))
        return (*rows, *(CheckRecord(gap.name, None, None, None, None, gap.verdict) for gap in self.gaps))

    @property
    def reasons(self) -> list[str]:
        """The checks that gave the verdict; of a pass, that is all of them."""
        return [one.reason for one in self._all if one.verdict == self.verdict]

    @property
    def remarks(self) -> list[str]:
        """What a reader should see first, as sentences."""
        return [*(f"{gap.reason[0].upper()}{gap.reason[1:]}." for gap in self.gaps), *self.causes]

    @property
    def _all(self) -> list[Check | Gap]:
        return [*self.gaps, *self.checks]


def _worst(checks: list[Check | Gap], least: Verdict) -> Verdict:
    return max((least, *(check.verdict for check in checks)), key=SEVERITY.__getitem__)
