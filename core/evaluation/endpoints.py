"""Benchmark servers that are already running, or set one beside results that were saved."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import Source
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.core.evaluation.benchmarked import BenchmarkedModel, LiveModel
from kiln.core.evaluation.cases import Case, Mark, take_cases
from kiln.core.evaluation.connection import Endpoint
from kiln.core.evaluation.continuations import Continuation
from kiln.core.evaluation.driver import Baseline, Evaluation, run_benchmark
from kiln.core.evaluation.findings import FIXED, Findings
from kiln.core.evaluation.gaps import Gap
from kiln.core.evaluation.loads import case_tokens, needed_context, plan_loads
from kiln.core.evaluation.quality import scoring_options
from kiln.core.evaluation.questions import Questions, write_replies
from kiln.core.evaluation.remote_reference import AT_URL, RemoteReference, check_reference
from kiln.core.evaluation.slowdown import (
    SpeedRecord,
    slowdowns_from_records,
    slowdowns_side_by_side,
    why_not_comparable,
)
from kiln.core.evaluation.speed import Stopwatch, run_repeats, vocabulary_of
from kiln.core.evaluation.suite import Answers, Suite, ask, ask_under_load
from kiln.core.evaluation.task_scores import Tasks, TaskScores, score_tasks
from kiln.core.evaluation.teacher_forcing import Decoded, decode_along
from kiln.core.evaluation.text_tests import TextTests
from kiln.core.progress import Progress, no_progress
from kiln.core.recipe import Benchmark, Recipe

log = logging.getLogger(__name__)

UNKNOWN = "unknown"  # a server does not say what it runs on
FORMAT_VERSION = 2  # in version 1, every token of a sample counts


@dataclass(frozen=True)
class Results(BenchmarkedModel):
    """One server's results, as `kiln bench --save` keeps them: with the questions, for another to be asked the same."""

    model: str
    suite: Suite | None  # None without a tokenizer
    answers: Answers | None
    tasks_key: str | None
    tasks: TaskScores
    speed: SpeedRecord
    limit: int | None = None  # of the server's context
    cases_key: str | None = None
    marks: list[Mark] | None = None

    def answer(self, suite: Suite) -> Answers:
        if self.answers is None:
            raise InputError(f"The saved results of {self.model} hold no answers. Measure them again.")
        return self.answers

    def solve(self, tasks: Tasks) -> TaskScores | None:
        return self.tasks if self.tasks_key == tasks.fingerprint() else None

    def take(self, cases: Sequence[Case]) -> list[Mark] | None:
        return self.marks if self.cases_key == _cases_key(cases) else None

    def time(self) -> SpeedRecord:
        return self.speed


@dataclass(frozen=True)
class _Running(LiveModel):
    watch: Stopwatch  # which has timed it
    tokenizer: Path | None
    limit: int
    config: Benchmark
    progress: Progress

    def write(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        return write_replies(self.watch.server, prompts, max_tokens, self.progress)

    def take(self, cases: Sequence[Case]) -> list[Mark]:
        return take_cases(self.watch.server, cases, case_tokens(self.config, self.limit), self.progress)

    def answer(self, suite: Suite) -> Answers:
        return ask(self.watch.server, suite, self.progress)

    def continue_under_load(self, suite: Suite) -> list[Continuation]:
        return ask_under_load(self.watch.server, suite, self.config.concurrency, self.progress)

    def follow(self, suite: Suite, paths: Sequence[Continuation], own: Answers) -> list[Decoded]:
        return decode_along(self.watch.server, suite.prompts, paths, own.continuations, suite.top, self.progress)

    def solve(self, tasks: Tasks) -> TaskScores:
        return score_tasks(self.watch.server, tasks, self.tokenizer, self.limit, self.config.concurrency)

    def time(self) -> SpeedRecord:
        return SpeedRecord(UNKNOWN, UNKNOWN, UNKNOWN, {}, self.watch.results(), warm_up_s=self.watch.warm_up_s)


def benchmark_endpoints(
    candidate: Endpoint,
    original: Endpoint | Results | None,
    champion: Endpoint | Results | None,
    reference: Endpoint | None,
    recipe: Recipe,
    source: Source,
    tests: TextTests,
    progress: Progress = no_progress,
) -> tuple[Evaluation, Results]:
    """The comparison, and the candidate's own results for saving. `reference` scores tokens, if logprobs lack."""
    config, sides = recipe.benchmark, [side for side in (candidate, original, champion) if side]
    live = [side for side in sides if isinstance(side, Endpoint)]
    limit = min([needed_context(config), *(side.limit for side in (*live, reference) if side and side.limit)])
    tokenizer = next((side.tokenizer for side in (*live, reference) if side and side.tokenizer), None)
    saved = _saved_suite([side for side in sides if isinstance(side, Results)])
    suite: Questions | Suite | None = saved
    texts = saved.samples if saved else []
    if tokenizer and len(live) == len(sides):
        length = min(config.max_tokens, limit - 1)
        samples = draw_samples(
            source,
            tokenizer,
            count=config.samples,
            max_tokens=length,
            seed=0,
            column=config.column,
            held_out_budget=config.budget,
        )
        suite, texts = Questions(samples, config, limit), samples.tokens
    if suite is None:
        if len(sides) > 1 or reference:
            raise InputError("Quality cannot be compared without the model's tokenizer. Name it with --tokenizer.")
        log.warning("The model's tokenizer was not found, so quality is not measured. Name it with --tokenizer.")
    elif reference:
        check_reference(reference, saved.context if saved else limit)

    grader = reference
    if not grader and isinstance(original, Endpoint) and scoring_options(original.client, config.top_logprobs):
        grader = original
    withheld = next(filter(None, (side.client.why_withheld for side in live)), None)
    if withheld and len(sides) > 1 and not grader:
        raise InputError(
            f"{withheld} To judge generated tokens instead, name a server of the original with --reference-url."
        )

    # All are up already, so they are timed in turns.
    loads, vocabulary = plan_loads(config, limit), vocabulary_of(texts)
    watches = {side: Stopwatch(side.client, loads, vocabulary) for side in live}
    run_repeats(list(watches.values()), config.repeats, progress)
    folder = Path(tokenizer.name_or_path) if tokenizer else None

    running = {side: _Running(watches[side], folder, limit, config, progress) for side in live}

    def model_of(side: Endpoint | Results) -> BenchmarkedModel:
        return side if isinstance(side, Results) else running[side]

    label = AT_URL if reference else "the original's server"
    scorer = RemoteReference(grader, folder, limit, config, progress, label) if grader else None
    baseline = None
    if champion:
        model = model_of(champion)
        baseline = Baseline(model, partial(_compare_speed, model.time(), in_turns=champion in live))
    suites = {FIXED: suite} if suite else {}
    found = run_benchmark(
        running[candidate],
        model_of(original) if original else None,
        baseline,
        suites,
        tests,
        recipe.gate,
        find_reference=(lambda: scorer) if scorer else None,
        context_limit=candidate.limit,
    )
    if withheld and suite:
        found.findings.notes.append(f"Perplexity was not measured. {withheld}")
    answers, speed = found.candidate.get(FIXED), found.findings.speeds["candidate"]
    tasks = tests.tasks.fingerprint() if tests.tasks else None, tests.scores.get("candidate") or {}
    cases = _cases_key(tests.cases), tests.marks.get("candidate")
    return found, Results(candidate.model, found.suites.get(FIXED), answers, *tasks, speed, candidate.limit, *cases)


def _cases_key(cases: Sequence[Case]) -> str:
    return fingerprint([asdict(case) for case in cases])


def _saved_suite(saved: list[Results]) -> Suite | None:
    if any(results.suite != saved[0].suite for results in saved):
        raise InputError("The saved results answer different questions. Measure one with the other as --original.")
    return saved[0].suite if saved else None


def _compare_speed(champion: SpeedRecord, findings: Findings, *, in_turns: bool) -> None:
    findings.speeds["champion"], candidate = champion, findings.speeds["candidate"]
    if difference := why_not_comparable(candidate, champion):
        findings.gaps.append(Gap("speed", f"speed is not comparable: {difference}; measure both alike"))
    elif in_turns:
        findings.slowdowns = slowdowns_side_by_side(candidate.timed, champion.timed)
    else:
        findings.slowdowns = slowdowns_from_records(candidate, champion)
