"""The benchmark: ask the original, the champion and the candidate the same questions, and compare what they give."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from kiln.core.evaluation.benchmarked import BenchmarkedModel, LiveModel, Participant, Reference
from kiln.core.evaluation.chat_api import chat_faults
from kiln.core.evaluation.continuations import Continuation
from kiln.core.evaluation.findings import EARLIER, FIXED, WITH_IMAGES, Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.gate import judge
from kiln.core.evaluation.generation import Generation, Grade, Reply, added_shortfall, replies_of, summarise_grades
from kiln.core.evaluation.logprob_gaps import BROKEN_LOGPROBS, NO_LOGPROBS, logprob_gaps, needs_reference
from kiln.core.evaluation.pictured import UNSCORED
from kiln.core.evaluation.questions import Questions
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.suite import Answers, Suite, compare_answers, compare_pictured, compare_with_champion
from kiln.core.evaluation.teacher_forcing import Decoded, decoding_kl_ratio
from kiln.core.evaluation.text_tests import TextTests
from kiln.core.evaluation.under_load import compare_under_load
from kiln.core.numerics.intervals import one_of
from kiln.core.recipe import Gate

CHAMPION_QUALITY = "quality beside the champion's"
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
    """The champion's part in a benchmark."""

    model: BenchmarkedModel | None  # None where its quality cannot be set beside the candidate's
    compare_speed: Callable[[Findings], None]  # adds the slowdowns, or a gap
    find_earlier: Callable[[Suite], Earlier | Gap | None] = lambda _: None  # called once the original has stopped
    rival: Participant | None = None  # the champion where it is another model, which only cases and tasks can compare


@dataclass(frozen=True)
class Evaluation:
    findings: Findings
    suites: dict[str, Suite]
    original: AnswersBySet
    candidate: AnswersBySet
    graded: list[tuple[Reply, Grade]]  # the candidate's single continuations, if a reference scored them


@dataclass
class _Asked:
    """All that one model has given, by held-out set."""

    answers: AnswersBySet = field(default_factory=dict)
    followed: dict[str, list[Decoded]] = field(default_factory=dict)  # along the original's continuations
    under_load: dict[str, list[Continuation]] = field(default_factory=dict)


@dataclass
class _Benchmark:
    """The models, and what is measured of each only once, however many looks there are."""

    candidate: LiveModel
    original: BenchmarkedModel | None
    baseline: Baseline | None
    tests: TextTests
    find_reference: Callable[[], Reference | Gap] | None
    one_engine: bool
    speeds: dict[str, SpeedRecord] = field(default_factory=dict)

    @property
    def champion(self) -> BenchmarkedModel | None:
        return self.baseline.model if self.baseline else None

    @property
    def is_judged(self) -> bool:
        return bool(self.original or self.champion or self.find_reference)

    def make_room(self, model: Participant | None) -> None:
        for other in (self.champion, self.candidate):
            if model and other and other is not model and not model.has_room():
                other.stop()

    def finish(self, role: str, model: BenchmarkedModel) -> None:
        self.tests.give(role, model)
        if role not in self.speeds:
            self.speeds[role] = model.time()


def run_benchmark(
    candidate: LiveModel,
    original: BenchmarkedModel | None,
    baseline: Baseline | None,
    held_out: Mapping[str, Questions | Suite],
    tests: TextTests,
    limits: Gate,
    *,
    find_reference: Callable[[], Reference | Gap] | None = None,
    gaps: Sequence[Gap] = (),
    one_engine: bool = False,
    context_limit: int | None = None,
    judges_speed: bool = True,
) -> Evaluation:
    """One model works at a time, the candidate after the other two: they would compete for cores, or for cards.

    While more samples could settle a check, all are asked again with twice as many. `find_reference` is called only
    if there are no logprobs to compare. `gaps` are known beforehand. `one_engine` says that all are served alike.
    `context_limit` is the candidate's.
    """
    bench = _Benchmark(candidate, original, baseline, tests, find_reference and cache(find_reference), one_engine)
    growing = {name: asked for name, asked in held_out.items() if isinstance(asked, Questions)}
    looks = max((len(asked.sizes) for asked in growing.values()), default=1) if bench.is_judged else 1
    writer = original or bench.champion or candidate
    for look in range(looks):
        bench.make_room(writer)
        suites = {
            name: one if isinstance(one, Suite) else one.suite(look, writer.write, writer.write_pictured)
            for name, one in held_out.items()
        }
        with one_of(looks):
            found = _look(bench, suites)
        findings = found.findings
        findings.gaps = [*gaps, *findings.gaps]
        for name in (name for name, asked in growing.items() if asked.samples.with_images and name in found.original):
            if comparison := compare_pictured(found.original[name], found.candidate[name]):
                findings.comparisons[WITH_IMAGES[name]] = comparison
            elif name == FIXED:
                findings.gaps.append(UNSCORED)
        tests.compare(findings)
        if not judge(findings, limits).wants_samples:
            break
    findings.gaps, findings.speeds = list(dict.fromkeys(findings.gaps)), bench.speeds
    findings.shared_prompt = min(suites[FIXED].starts, default=0) if FIXED in suites else 0
    if fixed := growing.get(FIXED):
        findings.samples = fixed.sizes[min(look, len(fixed.sizes) - 1)]
        findings.has_spare_rows = fixed.samples.used >= fixed.config.budget

    if bench.is_judged and context_limit and (judged := max(one.context for one in suites.values())) < context_limit:
        findings.notes.append(
            f"Contexts were judged up to {judged:,} of the server's {context_limit:,} tokens. Longer ones take more "
            f"held-out text{'' if one_engine else ', and --long-tokens'}."
        )
    if not findings.speeds["candidate"].timed:
        findings.notes.append("Speed was not judged: on this backend it says nothing about a Gaudi's.")
    elif not judges_speed:
        findings.is_speed_a_check = True
        findings.notes.append(
            "Speed was not judged: off a card it is only a short check, unless --profile asks for more."
        )
    elif baseline:
        baseline.compare_speed(findings)
    else:
        findings.notes.append("Speed has no baseline: there is no champion yet.")
    if FIXED in suites and all(chat.refusal for chat in found.candidate[FIXED].chats):
        findings.notes.append("The chat endpoint was not judged: the server takes no chats, or none were asked.")
    return found


def _look(bench: _Benchmark, suites: dict[str, Suite]) -> Evaluation:
    findings, baseline = Findings(), bench.baseline
    original, champion, candidate = bench.original, bench.champion, bench.candidate
    before = _ask(original, suites, {}).answers
    if original:
        bench.finish("original", original)
        original.stop()
    # A reference is on another engine, and so shows by itself what a new one has changed.
    has_scores = any(answers.scores for answers in before.values())
    if isinstance(earlier := baseline.find_earlier(suites[FIXED]) if baseline and has_scores else None, Gap):
        findings.gaps.append(earlier)
    if baseline and baseline.rival:
        bench.tests.give("rival", baseline.rival)
        baseline.rival.stop()
    champions = _ask(champion, suites, before)
    if champion:
        bench.tests.give("champion", champion, solves=not original)
    bench.make_room(candidate)

    ours = _ask(candidate, suites, before if champion else {})
    after = ours.answers
    for name, suite in suites.items() if bench.is_judged else ():
        ours.under_load[name] = candidate.continue_under_load(suite)
        if found := compare_under_load(after[name].continuations, ours.under_load[name], suite.top):
            findings.under_load[name] = found
        findings.gaps += chat_faults(before[name].chats if before else (), after[name].chats)
    if isinstance(earlier, Earlier):
        now = candidate.answer(earlier.suite)
        findings.comparisons[EARLIER] = compare_answers(earlier.answers, now, earlier.suite.top)
        if not any(answers.lacks_logprobs for answers in after.values()):  # or that is a gap already
            findings.gaps += logprob_gaps(earlier.answers, now)
    bench.finish("candidate", candidate)

    wanted = any(
        needs_reference(before.get(name), champions.answers.get(name), after[name], one_engine=bench.one_engine)
        for name in suites
    )
    reference = bench.find_reference() if bench.find_reference and wanted else None
    graded: list[tuple[Reply, Grade]] = []
    if isinstance(reference, Reference):
        bench.make_room(reference)
        for name, suite in suites.items():
            graded += _compare_tokens(findings, name, suite, reference, ours, champions)
            if champion and (theirs := compare_with_champion(None, after[name], champions.answers[name])):
                findings.against_champion[name] = theirs
        findings.notes.append(f"It was judged by its tokens, which {reference.label} scored. There is no perplexity.")
        bench.tests.give("original", reference)
        reference.stop()
    elif reference:
        findings.gaps.append(reference)
    elif bench.is_judged:
        _compare_logprobs(findings, suites, before, ours, champions, one_engine=bench.one_engine)
    return Evaluation(findings, suites, before, after, graded)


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
