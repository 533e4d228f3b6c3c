"""Decide whether a candidate may be promoted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from kiln.core.choices import Verdict
from kiln.core.evaluation.findings import EARLIER, FRESH, Findings, Gap, Question
from kiln.core.evaluation.generation import Generation, Graded
from kiln.core.evaluation.quality import Quality
from kiln.core.evaluation.suite import AgainstChampion, Comparison
from kiln.core.evaluation.under_load import UnderLoad
from kiln.core.numerics.intervals import UNBOUNDED, Interval
from kiln.core.recipe import Gate

Bound = Literal["at most", "at least"]
Subject = Literal[
    "prompts", "length", "decoding", "generation", "load", "task", "champion", "speed", "scales", "engine"
]
SEVERITY: dict[Verdict, int] = {"pass": 0, "inconclusive": 1, "fail": 2}
WRONG_ENGINE = "this engine computes this model wrongly"
WRONG_UNDER_LOAD = "the server is wrong under load"
DECODING_KL_RATIO = "decoding KL over the champion's"
LEAST_KL_LIMIT = 1e-3
OPENINGS = {FRESH: "on fresh text, ", EARLIER: "against the original on the champion's engine, "}


@dataclass(frozen=True)
class Check:
    name: str
    figure: float
    bound: Bound
    limit: float
    interval: tuple[float, float] | None = None
    subject: Subject = "prompts"
    rules_out: float | None = None  # what the interval must exclude for a pass, if not the limit itself

    @property
    def verdict(self) -> Verdict:
        sign = 1 if self.bound == "at most" else -1
        best, worst = sorted(sign * end for end in self.interval or (self.figure, self.figure))
        if math.isnan(self.figure) or not best <= sign * self.limit:  # so written that a NaN interval fails too
            return "fail"
        excluded = self.limit if self.rules_out is None else self.rules_out
        return "pass" if sign * self.figure <= sign * self.limit and worst <= sign * excluded else "inconclusive"

    @property
    def question(self) -> Question:
        return "replace" if self.subject in ("champion", "speed") else "faithful"

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def interval_text(self) -> str:
        if not self.interval:
            return ""
        low, high = self.interval
        return "too few samples for an interval" if high >= UNBOUNDED / 2 > self.figure else f"{low:.4g} to {high:.4g}"

    @property
    def reason(self) -> str:
        wording = {"pass": "and had to be", "fail": "but must be", "inconclusive": "which does not show it to be"}
        figure = f"{self.figure:.4g} ({self.interval_text})" if self.interval else f"{self.figure:.4g}"
        reason = f"{self.name} is {figure}, {wording[self.verdict]} {self.bound} {self.limit:.4g}"
        if self.subject == "load" and self.verdict == "fail":
            return f"{WRONG_UNDER_LOAD}: {reason}"
        return f"{WRONG_ENGINE}: {reason}" if self.subject == "engine" and not self.passed else reason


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


def judge(findings: Findings, limits: Gate, backend: str | None = None) -> Decision:
    checks: list[Check] = []
    for name in dict.fromkeys([*findings.comparisons, *findings.generation, *findings.against_champion]):
        found = [*_original_checks(findings.comparisons[name], limits)] if name in findings.comparisons else []
        found += _generation_checks(findings.generation[name], limits) if name in findings.generation else []
        found += _load_checks(findings.under_load[name], limits) if name in findings.under_load else []
        found += _champion_checks(findings.against_champion[name], limits) if name in findings.against_champion else []
        checks += [replace(check, name=OPENINGS.get(name, "") + check.name) for check in found]
    checks += [
        _check(f"drop in {task.name}", task.drop, "at most", limits.max_task_drop, "task") for task in findings.tasks
    ]
    checks += speed_checks(findings.slowdowns, limits)
    if most := limits.max_engine_error:
        checks += [
            Check(f"the engine's error on the original's {part}", ratio, "at most", most, subject="engine")
            for part, ratio in findings.engine_errors.items()
        ]
    gaps = list(findings.gaps)
    if findings.comparisons and not any(one.quality or one.greedy for one in findings.comparisons.values()):
        gaps.append(Gap("answers", "the servers gave neither logprobs nor tokens to compare", "faithful"))
    if backend and limits.require_backend not in (None, backend):
        reason = f"the backend is {backend}, but must be {limits.require_backend}; run `kiln promote` there"
        gaps.append(Gap("required backend", reason, "faithful"))
    return Decision(tuple(checks), tuple(gaps))


def speed_checks(slowdowns: dict[str, Interval], limits: Gate) -> list[Check]:
    """One for each workload. Timing is noisy, so a figure within the limit passes once twice that is ruled out."""
    limit = limits.max_slowdown
    checks = (
        _check(f"slowdown of the {name} workload", found, "at most", limit, "speed")
        for name, found in slowdowns.items()
    )
    return [replace(check, rules_out=max(limit, 2 * limit - 1)) for check in checks]


def kl_limits(limits: Gate) -> tuple[float, float]:
    """The limits over all tokens and over a part. On a model's own text, KL is the log of the perplexity ratio."""
    overall = limits.max_kl or max(math.log(limits.max_perplexity_ratio), LEAST_KL_LIMIT)
    return overall, limits.max_kl_by_length or 2 * overall


def _check(name: str, found: Interval, bound: Bound, limit: float, subject: Subject) -> Check:
    return Check(name, found.value, bound, limit, (found.low, found.high), subject)


def _prompt_checks(quality: Quality, limits: Gate) -> Iterator[Check]:
    rows: tuple[tuple[str, str, Bound, float], ...] = (
        ("perplexity ratio", "perplexity_ratio", "at most", limits.max_perplexity_ratio),
        ("top-1 agreement", "top1_agreement", "at least", limits.min_top1_agreement),
        ("KL", "kl", "at most", kl_limits(limits)[0]),
    )
    for name, key, bound, limit in rows:
        if (figure := getattr(quality, key)) is not None:
            found = quality.intervals.get(key)
            yield Check(name, figure, bound, limit, (found.low, found.high) if found else None)


def _original_checks(comparison: Comparison, limits: Gate) -> Iterator[Check]:
    part_limit = kl_limits(limits)[1]
    if comparison.quality:
        yield from _prompt_checks(comparison.quality, limits)
    if bands := [
        _check(
            f"KL at {band.shortest:,} to {band.longest:,} tokens of context", band.kl, "at most", part_limit, "length"
        )
        for band in comparison.bands
    ]:
        yield max(bands, key=lambda check: (SEVERITY[check.verdict], check.figure))
    if greedy := comparison.greedy:
        yield _check("agreement of greedy decoding", greedy.agreement, "at least", _least_greedy(limits), "decoding")
        if greedy.kl:
            yield _check("KL while decoding", greedy.kl, "at most", part_limit, "decoding")


def _least_greedy(limits: Gate) -> float:
    return limits.min_top1_agreement if limits.min_greedy_agreement is None else limits.min_greedy_agreement


def _generation_checks(found: Generation, limits: Gate) -> Iterator[Check]:
    most = limits.max_shortfall or 2 * kl_limits(limits)[0]

    def checks(graded: Graded, when: str, subject: Subject) -> list[Check]:
        least = limits.min_top1_agreement
        return [
            _check(f"top-1 agreement with the reference{when}", graded.top1_agreement, "at least", least, subject),
            _check(f"shortfall in logprob{when}", graded.shortfall, "at most", most, subject),
        ]

    yield from (alone := checks(found.alone, "", "generation"))
    if all(check.verdict != "fail" for check in alone):  # or the load would be blamed for what is wrong without it
        yield from checks(found.under_load, " of concurrent requests", "load")
    if found.over_champion:
        yield _check("shortfall beyond the champion's", found.over_champion, "at most", most / 2, "champion")


def _load_checks(found: UnderLoad, limits: Gate) -> Iterator[Check]:
    """Two sound runs may each stray from the original as far as the limits allow, and so twice as far apart."""
    least = _least_greedy(limits) ** 2
    yield _check("agreement of concurrent with single requests", found.agreement, "at least", least, "load")
    if found.kl:
        yield _check("KL of concurrent from single requests", found.kl, "at most", kl_limits(limits)[1], "load")


def _champion_checks(found: AgainstChampion, limits: Gate) -> Iterator[Check]:
    limit = limits.max_champion_perplexity_ratio or max(1.0, (1 + limits.max_perplexity_ratio) / 2)
    yield _check("perplexity over the champion's", found.perplexity_ratio, "at most", limit, "champion")
    if found.kl_ratio:
        yield _check("KL over the champion's", found.kl_ratio, "at most", limits.max_champion_kl_ratio, "champion")
    if ratio := found.decoding_kl_ratio:
        # Far fewer tokens are decoded than scored, so a figure within the limit passes once twice that is ruled out.
        most = limits.max_champion_kl_ratio
        check = _check(DECODING_KL_RATIO, ratio, "at most", most, "champion")
        yield replace(check, rules_out=max(most, 2 * most - 1))
