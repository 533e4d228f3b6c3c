"""The benchmark: ask the original, the champion and the candidate the same questions, and compare what they give."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from kiln.core.evaluation.benchmarked import BenchmarkedModel, LiveModel, Participant, Reference
from kiln.core.evaluation.continuations import Continuation
from kiln.core.evaluation.findings import EARLIER, Findings, Gap
from kiln.core.evaluation.generation import Generation, Grade, Reply, added_shortfall, replies_of, summarise_grades
from kiln.core.evaluation.logprob_gaps import BROKEN_LOGPROBS, NO_LOGPROBS, logprob_gaps, needs_reference
from kiln.core.evaluation.suite import Answers, Suite, compare_answers, compare_with_champion
from kiln.core.evaluation.task_scores import Tasks, TaskScores, compare_tasks
from kiln.core.evaluation.teacher_forcing import Decoded, decoding_kl_ratio
from kiln.core.evaluation.under_load import compare_under_load

CHAMPION_QUALITY = "quality beside the champion's"
OTHER_TASKS = Gap(
    "tasks",
    "the saved results are for other problems than these tasks; save them again with the same flags",
    "faithful",
)
NO_TOKEN_IDS = Gap(
    "token ids",
    "the candidate's server gives no token ids, so the reference had nothing to score; upgrade its engine",
    "faithful",
)

AnswersBySet = dict[str, Answers]  # by held-out set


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
    graded: list[tuple[Reply, Grade]]  # the candidate's single continuations, if a reference scored them


@dataclass
class _Asked:
    """All that one model has given, by held-out set."""

    answers: AnswersBySet = field(default_factory=dict)
    followed: dict[str, list[Decoded]] = field(default_factory=dict)  # along the original's continuations
    under_load: dict[str, list[Continuation]] = field(default_factory=dict)


def run_benchmark(
    candidate: LiveModel,
    original: BenchmarkedModel | None,
    baseline: Baseline | None,
    suites: Mapping[str, Suite],
    tasks: Tasks | None,
    *,
    find_reference: Callable[[], Reference | Gap] | None = None,
    gaps: Sequence[Gap] = (),
    one_engine: bool = False,
    context_limit: int | None = None,
) -> Evaluation:
    """One model works at a time, the candidate after the other two: they would compete for cores, or for cards.

    `find_reference` is called only if there are no logprobs to compare. `gaps` are known beforehand. `one_engine` says
    that all are served alike. `context_limit` is the candidate's, if the suites may fall short of it.
    """
    findings, champion = Findings(gaps=list(gaps)), baseline.model if baseline else None
    is_judged = bool(original or champion or find_reference)
    before = _ask(original, suites, {}).answers
    their_scores = original.solve(tasks) if original and tasks else None
    if original:
        findings.speeds["original"] = original.time()
        original.stop()
    # A reference is on another engine, and so shows by itself what a new one has changed.
    has_scores = any(answers.scores for answers in before.values())
    if isinstance(earlier := baseline.find_earlier() if baseline and has_scores else None, Gap):
        findings.gaps.append(earlier)
    champions = _ask(champion, suites, before)
    if champion and not candidate.has_room():
        champion.stop()

    ours = _ask(candidate, suites, before if champion else {})
    after = ours.answers
    for name, suite in suites.items() if is_judged else ():
        ours.under_load[name] = candidate.continue_under_load(suite)
        if found := compare_under_load(after[name].continuations, ours.under_load[name], suite.top):
            findings.under_load[name] = found
    if isinstance(earlier, Earlier):
        now = candidate.answer(earlier.suite)
        findings.comparisons[EARLIER] = compare_answers(earlier.answers, now, earlier.suite.top)
        if not any(answers.lacks_logprobs for answers in after.values()):  # or that is a gap already
            findings.gaps += logprob_gaps(earlier.answers, now)
    scores = (candidate.solve(tasks) if tasks else None) or {}
    findings.speeds["candidate"] = candidate.time()

    wanted = any(
        needs_reference(before.get(name), champions.answers.get(name), after[name], one_engine=one_engine)
        for name in suites
    )
    reference = find_reference() if find_reference and wanted else None
    graded: list[tuple[Reply, Grade]] = []
    if isinstance(reference, Reference):
        for model in filter(None, (champion, candidate)):
            if not reference.has_room():
                model.stop()
        for name, suite in suites.items():
            graded += _compare_tokens(findings, name, suite, reference, ours, champions)
            if name in champions.answers and (
                theirs := compare_with_champion(None, after[name], champions.answers[name])
            ):
                findings.against_champion[name] = theirs
        findings.notes.append(f"It was judged by its tokens, which {reference.label} scored. There is no perplexity.")
    elif reference:
        findings.gaps.append(reference)
    elif is_judged:
        _compare_logprobs(findings, suites, before, ours, champions, one_engine=one_engine)
    other: Participant | None = original or (reference if isinstance(reference, Reference) else champion)
    if other and tasks:
        if (their_scores := their_scores if original else other.solve(tasks)) is None:
            findings.gaps.append(OTHER_TASKS)
        else:
            findings.tasks = compare_tasks(their_scores, scores)
    if isinstance(reference, Reference):
        reference.stop()
    findings.gaps = list(dict.fromkeys(findings.gaps))

    if is_judged and context_limit and (judged := max(suite.context for suite in suites.values())) < context_limit:
        findings.notes.append(
            f"Contexts were judged up to {judged:,} of the server's {context_limit:,} tokens; see --long-tokens."
        )
    if not findings.speeds["candidate"].timed:
        findings.notes.append("Speed was not judged: on this backend it says nothing about a Gaudi's.")
    elif baseline:
        baseline.compare_speed(findings)
    else:
        findings.notes.append("Speed has no baseline: there is no champion yet.")
    return Evaluation(findings, before, after, scores, graded)


def _ask(model: BenchmarkedModel | None, suites: Mapping[str, Suite], lead: AnswersBySet) -> _Asked:
    """The model's answers. It also decodes along the continuations of `lead`, where both give logprobs."""
    asked = _Asked()
    if model is None:
        return asked
    for name, suite in suites.items():
        own = asked.answers[name] = model.answer(suite)
        if name in lead and not (lead[name].lacks_logprobs or own.lacks_logprobs):
            asked.followed[name] = model.follow(suite, lead[name].continuations, own)
    return asked


def _compare_logprobs(
    findings: Findings,
    suites: Mapping[str, Suite],
    before: AnswersBySet,
    candidate: _Asked,
    champion: _Asked,
    *,
    one_engine: bool,
) -> None:
    after = candidate.answers
    if any(answers.has_broken_logprobs for answers in after.values()):
        findings.gaps.append(BROKEN_LOGPROBS)
    for name, answers in champion.answers.items():
        ratio = None
        if name in candidate.followed and name in champion.followed:
            followed = candidate.followed[name], champion.followed[name]
            ratio = decoding_kl_ratio(before[name].continuations, *followed, suites[name].top)
        if found := compare_with_champion(before.get(name), after[name], answers, ratio):
            findings.against_champion[name] = found
        if before and after[name].scores and (not found or (answers.lacks_logprobs and name in candidate.followed)):
            findings.gaps.append(
                Gap(CHAMPION_QUALITY, "the champion's server fails requests for logprobs; see its log")
            )
    # Without an original, the champion stands in for it where there are no logprobs.
    for name, answers in (before or ({} if findings.against_champion else champion.answers)).items():
        findings.comparisons[name] = compare_answers(answers, after[name], suites[name].top)
        gaps = logprob_gaps(answers, after[name])
        if one_engine and after[name].lacks_logprobs:
            gaps = gaps or [NO_LOGPROBS]
        elif not (gaps or answers.scores or after[name].scores):
            findings.notes.append(
                "Neither server offers logprobs, so generated tokens were compared. --reference-url judges them better."
            )
        findings.gaps += gaps


def _compare_tokens(
    findings: Findings, name: str, suite: Suite, reference: Reference, candidate: _Asked, champion: _Asked
) -> list[tuple[Reply, Grade]]:
    """Have the reference score what each side generated. Returns the candidate's single replies with their grades."""
    known: dict[str, Grade] = {}  # a reply that two sides share is scored once

    def graded(continuations: list[Continuation]) -> list[tuple[Reply, Grade]]:
        replies = replies_of(suite.prompts, continuations, suite.context) or []
        if new := {key: reply for reply in replies if (key := repr(reply)) not in known}:
            known.update(zip(new, reference.grade(list(new.values())), strict=True))
        return [(reply, known[repr(reply)]) for reply in replies]

    def grades(continuations: list[Continuation]) -> list[Grade]:
        return [grade for _, grade in graded(continuations)]

    singles = candidate.answers[name].continuations
    if not ((alone := grades(singles)) and (together := grades(candidate.under_load[name]))):
        findings.gaps.append(NO_TOKEN_IDS)
        return []
    theirs = grades(champion.answers[name].continuations) if champion.answers else []
    if champion.answers and not theirs:
        findings.gaps.append(Gap(CHAMPION_QUALITY, "the champion's server gives no token ids; upgrade its engine"))
    over_champion = added_shortfall(alone, theirs) if theirs else None
    findings.generation[name] = Generation(summarise_grades(alone), summarise_grades(together), over_champion)
    return graded(singles)
