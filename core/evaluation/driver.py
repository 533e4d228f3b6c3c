"""The benchmark: ask the original, the champion and the candidate the same questions, and compare what they give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kiln.core.evaluation.findings import EARLIER, Findings, Gap
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.suite import Answers, Suite, compare_answers, compare_with_champion
from kiln.core.evaluation.task_scores import Tasks, TaskScores, compare_tasks

CHAMPION_QUALITY = "quality beside the champion's"
NO_LOGPROBS = Gap(
    "logprobs",
    "the engine gives no logprobs, so perplexity and KL were not judged; drop any flag against them, or upgrade",
)
OTHER_TASKS = Gap(
    "tasks",
    "the saved results are for other problems than these tasks; save them again with the same flags",
    "faithful",
)

AnswersBySet = dict[str, Answers]  # by held-out set


class BenchmarkedModel(ABC):
    """A model under benchmark: a server that Kiln starts, one that is running, or results that were saved."""

    @abstractmethod
    def answer(self, suite: Suite) -> Answers: ...

    @abstractmethod
    def solve(self, tasks: Tasks) -> TaskScores | None:
        """None if it cannot be asked these."""

    @abstractmethod
    def time(self) -> SpeedRecord: ...

    def has_room(self) -> bool:
        """Whether it could answer now, beside whatever else runs."""
        return True

    def stop(self) -> None:
        """Free its cards and memory. It may be asked again later."""
        return


@dataclass(frozen=True)
class Earlier:
    """The original's answers from the engine and settings with which the champion passed."""

    suite: Suite
    answers: Answers


@dataclass(frozen=True)
class Baseline:
    """What the champion sets for a candidate to keep up with."""

    model: BenchmarkedModel | None  # None if its answers are not compared
    compare_speed: Callable[[Findings], None]  # adds to findings that are otherwise complete
    find_earlier: Callable[[], Earlier | Gap | None] = lambda: None  # may start a server


@dataclass(frozen=True)
class Evaluation:
    findings: Findings
    original: AnswersBySet
    candidate: AnswersBySet
    task_scores: TaskScores  # the candidate's


def run_benchmark(
    candidate: BenchmarkedModel,
    original: BenchmarkedModel | None,
    baseline: Baseline | None,
    suites: Mapping[str, Suite],
    tasks: Tasks | None,
    *,
    gaps: Sequence[Gap] = (),
    needs_logprobs: bool = False,
    context_limit: int | None = None,
) -> Evaluation:
    """One model works at a time, the candidate last: they would compete for cores, or for cards.

    `gaps` are known beforehand. Without `needs_logprobs`, generated tokens will do where no server gives logprobs.
    `context_limit` is the candidate's, if the suites may fall short of it.
    """

    def ask(model: BenchmarkedModel | None) -> AnswersBySet:
        return {name: model.answer(suite) for name, suite in suites.items()} if model else {}

    findings, champion = Findings(gaps=list(gaps)), baseline.model if baseline else None
    reference = original or champion
    before = ask(original)
    reference_scores = reference.solve(tasks) if reference and tasks else None
    if original:
        findings.speeds["original"] = original.time()
        original.stop()
    if isinstance(earlier := baseline.find_earlier() if baseline else None, Gap):
        findings.gaps.append(earlier)
    champions = ask(champion)
    if champion and not candidate.has_room():
        champion.stop()

    after = ask(candidate)
    for name, answers in champions.items():
        if found := compare_with_champion(before.get(name), after[name], answers):
            findings.against_champion[name] = found
    # Without an original, the champion stands in for it where there are no logprobs.
    for name, answers in (before or ({} if findings.against_champion else champions)).items():
        _compare(findings, name, suites[name], answers, after[name], needs_logprobs=needs_logprobs)
    if before and any(after[name].scores and name not in findings.against_champion for name in champions):
        findings.gaps.append(Gap(CHAMPION_QUALITY, "the champion's server fails requests for logprobs; see its log"))
    if isinstance(earlier, Earlier):
        now = candidate.answer(earlier.suite)
        findings.comparisons[EARLIER] = compare_answers(earlier.answers, now, earlier.suite.top)
        if not any(answers.lacks_logprobs for answers in after.values()):  # or that is a gap already
            findings.gaps += _logprob_gaps(earlier.answers, now)
    if reference and context_limit and (judged := max(suite.context for suite in suites.values())) < context_limit:
        findings.notes.append(
            f"Contexts were judged up to {judged:,} of the server's {context_limit:,} tokens; see --long-tokens."
        )

    scores = (candidate.solve(tasks) if tasks else None) or {}
    if reference_scores is not None:
        findings.tasks = compare_tasks(reference_scores, scores)
    elif reference and scores:
        findings.gaps.append(OTHER_TASKS)
    findings.speeds["candidate"] = candidate.time()
    if not findings.speeds["candidate"].timed:
        findings.notes.append("Speed was not judged: on this backend it says nothing about a Gaudi's.")
    elif baseline:
        baseline.compare_speed(findings)
    else:
        findings.notes.append("Speed has no baseline: there is no champion yet.")
    return Evaluation(findings, before, after, scores)


def _compare(
    findings: Findings, name: str, suite: Suite, reference: Answers, candidate: Answers, *, needs_logprobs: bool
) -> None:
    findings.comparisons[name] = compare_answers(reference, candidate, suite.top)
    gaps = _logprob_gaps(reference, candidate)
    if needs_logprobs and candidate.lacks_logprobs:
        gaps = gaps or [NO_LOGPROBS]
    elif not (reference.scores or candidate.scores):
        findings.notes.append("Neither server offers logprobs, so generated tokens were compared.")
    findings.gaps += [gap for gap in gaps if gap not in findings.gaps]


def _logprob_gaps(original: Answers, candidate: Answers) -> list[Gap]:
    """A gap if only one side gave logprobs. The candidate's lack fails: that is how a model that computes NaN shows."""
    before, after = original.logprobs, candidate.logprobs
    if lost := [part for part in before if before[part] and not after[part]]:
        reason = f"the candidate's server fails requests for logprobs of {' and '.join(lost)}, which the other answers"
        return [Gap("logprobs", f"{reason}; see its log", "faithful", "fail")]
    if before != after:
        reason = "the server to compare with fails requests for logprobs, which the candidate's answers; see its log"
        return [Gap("logprobs", reason, "faithful")]
    return []
