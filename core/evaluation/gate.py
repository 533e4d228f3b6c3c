"""Set the findings against the recipe's limits."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kiln.core.evaluation.cases import CaseFigures
from kiln.core.evaluation.checks import SEVERITY, Check, Decision, Subject
from kiln.core.evaluation.findings import EARLIER, FIXED, FRESH, WITH_IMAGES, Findings
from kiln.core.evaluation.gaps import Gap, Question
from kiln.core.evaluation.generation import Generation, Graded
from kiln.core.evaluation.quality import Quality
from kiln.core.evaluation.suite import AgainstChampion, Comparison
from kiln.core.evaluation.under_load import UnderLoad
from kiln.core.numerics.intervals import Interval
from kiln.core.recipe import DEFAULT_LIMITS, Gate

DECODING_KL_RATIO = "decoding KL over the champion's"
REQUIRED_BACKEND = "required backend"
LEAST_KL_LIMIT = 1e-3
CASES_PER_LOSS = 20
CASES_NAMED = 5
OPENINGS = {FRESH: "on fresh text, ", EARLIER: "against the original on the champion's engine, "}
OPENINGS |= {WITH_IMAGES[FIXED]: "with images, ", WITH_IMAGES[FRESH]: "on fresh chats with images, "}


def judge(findings: Findings, limits: Gate, backend: str | None = None) -> Decision:
    checks: list[Check] = []
    for name in dict.fromkeys([*findings.comparisons, *findings.generation, *findings.against_champion]):
        found = [*_original_checks(findings.comparisons[name], limits)] if name in findings.comparisons else []
        found += _generation_checks(findings.generation[name], limits) if name in findings.generation else []
        found += _load_checks(findings.under_load[name], limits) if name in findings.under_load else []
        found += _champion_checks(findings.against_champion[name], limits) if name in findings.against_champion else []
        checks += [replace(check, name=OPENINGS.get(name, "") + check.name) for check in found]
    checks += [_check(f"drop in {task.name}", task.drop, "max_task_drop", limits, "task") for task in findings.tasks]
    for task in findings.champion_tasks:
        check = _check(f"drop from the champion in {task.name}", task.drop, "max_task_drop", limits, "task")
        checks.append(replace(check, question="replace"))
    checks += _case_checks(findings.cases, limits) if findings.cases else ()
    checks += speed_checks(findings.slowdowns, limits)
    for part, ratio in findings.engine_errors.items() if limits.max_engine_error else ():
        checks.append(
            _check(f"the engine's error on the original's {part}", ratio, "max_engine_error", limits, "engine")
        )
    gaps = list(findings.gaps)
    if any((check.subject, check.question, check.verdict) == ("task", "replace", "inconclusive") for check in checks):
        gaps.append(Gap("tasks that decide", "the tasks cannot tell it from the champion; add problems, or approve it"))
    if findings.comparisons and not any(one.quality or one.greedy for one in findings.comparisons.values()):
        gaps.append(Gap("answers", "the servers gave neither logprobs nor tokens to compare", "faithful"))
    if backend and limits.require_backend not in (None, backend):
        reason = f"the backend is {backend}, but must be {limits.require_backend}; run `kiln promote` there"
        gaps.append(Gap(REQUIRED_BACKEND, reason, "faithful"))
    return Decision(tuple(checks), tuple(gaps))


def speed_checks(slowdowns: dict[str, Interval], limits: Gate) -> list[Check]:
    """One for each workload."""
    return [
        _noisy(_check(f"slowdown of the {name} workload", found, "max_slowdown", limits, "speed"))
        for name, found in slowdowns.items()
    ]


def followed_limits(decision: Decision, limits: Gate) -> list[str]:
    """A sentence for each missed limit that the recipe sets only through another."""
    missed = dict.fromkeys(
        check.key.removeprefix("gate.") for check in decision.checks if check.key and not check.passed
    )
    unset = (key for key in missed if key in _FOLLOWS and getattr(limits, key) is None)
    return [f"gate.{key} is not set, so it follows gate.{_FOLLOWS[key]}." for key in unset]


_FOLLOWS = {
    **dict.fromkeys(("max_kl", "max_champion_perplexity_ratio"), "max_perplexity_ratio"),
    **dict.fromkeys(("max_kl_by_length", "max_shortfall"), "max_kl"),
    "min_greedy_agreement": "min_top1_agreement",
}


def limit_of(key: str, limits: Gate) -> float:
    """A key's limit. One that is unset follows another."""
    if (value := getattr(limits, key)) is not None:
        return float(value)
    if key in (usual := DEFAULT_LIMITS[limits.defaults or "fp8"]):
        return usual[key]
    ratio = limit_of("max_perplexity_ratio", limits)
    kl = limits.max_kl or max(math.log(ratio), LEAST_KL_LIMIT)  # as it is on a model's own text
    return {
        "max_kl": kl,
        "max_kl_by_length": 2 * kl,
        "max_shortfall": 2 * kl,
        "min_greedy_agreement": limit_of("min_top1_agreement", limits),
        "max_champion_perplexity_ratio": max(1.0, (1 + ratio) / 2),
    }[key]


def _check(name: str, found: Interval | float, key: str, limits: Gate, subject: Subject) -> Check:
    figure, interval = (found.value, (found.low, found.high)) if isinstance(found, Interval) else (found, None)
    return Check(
        name,
        figure,
        "at most" if key.startswith("max_") else "at least",
        limit_of(key, limits),
        interval,
        subject,
        key=f"gate.{key}",
        ideal=key.startswith("min_") or key.endswith(("_ratio", "_slowdown", "_error")),
        question="replace" if subject in ("champion", "speed") else "faithful",
    )


def _noisy(check: Check) -> Check:
    """For a ratio from few measurements: a figure within the limit passes once twice the allowed loss is ruled out."""
    return replace(check, rules_out=max(check.limit, 2 * check.limit - 1))


def _prompt_checks(quality: Quality, limits: Gate) -> Iterator[Check]:
    for name, field, key in (
        ("perplexity ratio", "perplexity_ratio", "max_perplexity_ratio"),
        ("top-1 agreement", "top1_agreement", "min_top1_agreement"),
        ("KL", "kl", "max_kl"),
    ):
        if (figure := getattr(quality, field)) is not None:
            yield _check(name, quality.intervals.get(field, figure), key, limits, "prompts")


def _original_checks(comparison: Comparison, limits: Gate) -> Iterator[Check]:
    if comparison.quality:
        yield from _prompt_checks(comparison.quality, limits)
    if bands := [
        _check(
            f"KL at {one.shortest:,} to {one.longest:,} tokens of context", one.kl, "max_kl_by_length", limits, "length"
        )
        for one in comparison.bands
    ]:
        yield max(bands, key=lambda check: (SEVERITY[check.verdict], check.figure))
    if greedy := comparison.greedy:
        yield _check("agreement of greedy decoding", greedy.agreement, "min_greedy_agreement", limits, "decoding")
    if comparison.decoding_kl:
        yield _check("KL while decoding", comparison.decoding_kl, "max_kl_by_length", limits, "decoding")


def _generation_checks(found: Generation, limits: Gate) -> Iterator[Check]:
    def checks(graded: Graded, when: str, subject: Subject) -> list[Check]:
        return [
            _check(
                f"top-1 agreement with the reference{when}",
                graded.top1_agreement,
                "min_top1_agreement",
                limits,
                subject,
            ),
            _check(f"shortfall in logprob{when}", graded.shortfall, "max_shortfall", limits, subject),
        ]

    yield from (alone := checks(found.alone, "", "generation"))
    if all(check.verdict != "fail" for check in alone):  # or the load would be blamed for what is wrong without it
        yield from checks(found.under_load, " of concurrent requests", "load")
    if found.over_champion:
        check = _check("shortfall beyond the champion's", found.over_champion, "max_shortfall", limits, "champion")
        yield replace(check, limit=check.limit / 2)


def _load_checks(found: UnderLoad, limits: Gate) -> Iterator[Check]:
    """Two sound runs may each stray from the original as far as the limits allow, and so twice as far apart."""
    check = _check(
        "agreement of concurrent with single requests", found.agreement, "min_greedy_agreement", limits, "load"
    )
    yield replace(check, limit=check.limit**2)
    if found.kl:
        yield _check("KL of concurrent from single requests", found.kl, "max_kl_by_length", limits, "load")


def _champion_checks(found: AgainstChampion, limits: Gate) -> Iterator[Check]:
    key = "max_champion_perplexity_ratio"
    yield _check("perplexity over the champion's", found.perplexity_ratio, key, limits, "champion")
    if found.kl_ratio:
        yield _check("KL over the champion's", found.kl_ratio, "max_champion_kl_ratio", limits, "champion")
    if ratio := found.decoding_kl_ratio:  # far fewer tokens are decoded than scored
        yield _noisy(_check(DECODING_KL_RATIO, ratio, "max_champion_kl_ratio", limits, "champion"))


def _case_checks(found: CaseFigures, limits: Gate) -> Iterator[Check]:
    def counted(name: str, cases: list[str], most: int, key: str, question: Question = "faithful") -> Check:
        named = ", ".join(cases[:CASES_NAMED]) + ", and more" * (len(cases) > CASES_NAMED)
        return Check(name, len(cases), "at most", most, subject="cases", key=key, question=question, detail=named)

    count = len(found.names)
    score = _check("the share of cases that are right", found.right() / count, "min_case_score", limits, "cases")
    yield replace(score, limit=max(score.limit, 1 / count))
    if any(found.required):
        yield counted("the number of required cases that are wrong", found.required_missed, 0, "benchmark.cases")
    most = count // CASES_PER_LOSS if limits.max_cases_lost is None else limits.max_cases_lost
    questions: dict[str, Question] = {"original": "faithful", "champion": "replace"}
    for role in (role for role in questions if role in found.marks):
        name = f"the number of cases lost against the {role}"
        yield counted(name, found.lost(role), most, "gate.max_cases_lost", questions[role])
