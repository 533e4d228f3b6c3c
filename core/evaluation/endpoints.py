"""Benchmark servers that are already running, or set one beside results that were saved."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from kiln.core.checkpoint.source import locate_model
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import Source
from kiln.core.errors import InputError, KilnError
from kiln.core.evaluation.client import Completions, RequestError
from kiln.core.evaluation.findings import FIXED, Findings, Gap, logprob_gaps
from kiln.core.evaluation.loads import needed_context, plan_loads
from kiln.core.evaluation.slowdown import (
    SpeedRecord,
    slowdowns_from_records,
    slowdowns_side_by_side,
    why_not_comparable,
)
from kiln.core.evaluation.speed import Stopwatch, run_repeats, vocabulary_of
from kiln.core.evaluation.suite import Answers, Suite, ask, compare_answers, compare_with_champion, make_suite
from kiln.core.evaluation.task_scores import Tasks, TaskScores, compare_tasks, score_tasks
from kiln.core.evaluation.tokenizer import load_tokenizer
from kiln.core.progress import Progress, no_progress
from kiln.core.recipe import Benchmark

log = logging.getLogger(__name__)

UNKNOWN = "unknown"  # a server does not say what it runs on


@dataclass(frozen=True)
class Results:
    """One server's, with the questions, so that another can later be asked the same."""

    model: str
    suite: Suite | None  # None without a tokenizer
    answers: Answers | None
    tasks_key: str | None
    tasks: TaskScores
    speed: SpeedRecord
    limit: int | None = None  # of the server's context


@dataclass(frozen=True)
class Endpoint:
    client: Completions
    limit: int | None  # of context, if it says
    tokenizer: Any | None


def connect(url: str, model: str | None, tokenizer: str | None, api_key: str | None) -> Endpoint:
    url = re.sub(r"(/v1(/chat)?(/completions|/models)?)?/*$", "", url.strip())
    url = url if "://" in url else f"http://{url}"
    try:
        address = httpx.URL(url)
        if address.scheme not in ("http", "https") or not address.host or address.userinfo or address.query:
            raise httpx.InvalidURL("")
    except httpx.InvalidURL:
        raise InputError(
            "Give a server as http://HOST:PORT, with no login or query. A key goes in VLLM_API_KEY."
        ) from None
    probe = Completions(url, model or "", api_key)
    try:
        offered = probe.models()
    except RequestError as error:
        if not (model and error.status == httpx.codes.NOT_FOUND):
            cure = "Set VLLM_API_KEY." if error.status in (401, 403) else "Check the address, and that it is up."
            raise InputError(f"{error} {cure}") from None
        offered = [{"id": model}]
    finally:
        probe.close()
    if not (entry := next((entry for entry in offered if model in (None, entry.get("id"))), None)):
        raise InputError(f"{url} does not serve {model or 'a model'}. It lists: {[one.get('id') for one in offered]}.")
    found = load_tokenizer(locate_model(tokenizer)) if tokenizer else _guess_tokenizer(entry)
    client = Completions(url, str(entry.get("id")), api_key, found.decode if found else None)
    return Endpoint(client, entry.get("max_model_len"), found)


def _guess_tokenizer(entry: dict[str, Any]) -> Any | None:
    """vLLM lists where its model came from."""
    for name in filter(None, (entry.get("root"), entry.get("id"))):
        with suppress(KilnError, OSError, ValueError):
            return load_tokenizer(locate_model(str(name)))
    return None


def measure_endpoints(
    sides: dict[str, Endpoint | Results],
    wish: Benchmark,
    source: Source,
    tasks: Tasks | None,
    progress: Progress = no_progress,
) -> dict[str, Results]:
    """By role; the candidate is live. Saved results decide the questions."""
    live = {role: side for role, side in sides.items() if isinstance(side, Endpoint)}
    results = {role: side for role, side in sides.items() if isinstance(side, Results)}
    limit = min([needed_context(wish), *(side.limit for side in live.values() if side.limit)])
    tokenizer = next((side.tokenizer for side in live.values() if side.tokenizer), None)
    suite = next((saved.suite for saved in results.values() if saved.suite), None)
    if any(saved.suite != suite for saved in results.values()):
        raise InputError("The saved results answer different questions. Measure one with the other as --original.")
    if suite is None and tokenizer and not results:
        length = min(wish.max_tokens, limit - 1)
        samples = draw_samples(source, tokenizer, count=wish.samples, max_tokens=length, seed=0, column=wish.column)
        suite = make_suite(samples.tokens, wish, limit)
    if suite is None:
        if len(sides) > 1:
            raise InputError("Quality cannot be compared without the model's tokenizer. Name it with --tokenizer.")
        log.warning("The model's tokenizer was not found, so quality is not measured. Name it with --tokenizer.")

    vocabulary = vocabulary_of(suite.samples if suite else [])
    watches = {role: Stopwatch(side.client, plan_loads(wish, limit), vocabulary) for role, side in live.items()}
    answers = {role: ask(side.client, suite, progress) if suite else None for role, side in live.items()}
    run_repeats(list(watches.values()), wish.repeats, progress)
    folder = Path(tokenizer.name_or_path) if tokenizer else None
    tasks_key = tasks.fingerprint() if tasks else None
    for role, watch in watches.items():
        scores = score_tasks(watch.server, tasks, folder, limit, wish.concurrency) if tasks else {}
        speed = SpeedRecord(UNKNOWN, UNKNOWN, UNKNOWN, {}, watch.results(), warm_up_s=watch.warm_up_s)
        results[role] = Results(watch.server.model, suite, answers[role], tasks_key, scores, speed, live[role].limit)
    return results


def compare_results(results: dict[str, Results], *, side_by_side: bool) -> Findings:
    """`side_by_side` says that the champion was timed in turns with the candidate."""
    candidate, original, champion = results["candidate"], results.get("original"), results.get("champion")
    findings = Findings(
        speeds={role: results[role].speed for role in ("original", "candidate", "champion") if role in results}
    )
    common = original.answers if original else None
    if champion and champion.answers and candidate.answers:
        found = compare_with_champion(common, candidate.answers, champion.answers)
        findings.against_champion = {FIXED: found} if found else {}
        if original and candidate.answers.scores and not found:
            findings.gaps.append(Gap("quality beside the champion's", "the champion's server gives no logprobs"))
    if reference := original or champion:
        _compare_quality(findings, reference, candidate, is_original=original is not None)
    if not champion:
        findings.notes.append("Speed has no baseline: no champion was given.")
        return findings
    if difference := why_not_comparable(candidate.speed, champion.speed):
        findings.gaps.append(Gap("speed", f"speed is not comparable: {difference}; measure both alike"))
    elif side_by_side:
        findings.slowdowns = slowdowns_side_by_side(candidate.speed.timed, champion.speed.timed)
    else:
        findings.slowdowns = slowdowns_from_records(candidate.speed, champion.speed)
    return findings


def _compare_quality(findings: Findings, reference: Results, candidate: Results, *, is_original: bool) -> None:
    """Without an original, the champion stands in for tasks, and for tokens where there are no logprobs."""
    if not (reference.answers and candidate.answers and (suite := candidate.suite)):
        return
    if is_original or not findings.against_champion:
        findings.comparisons[FIXED] = compare_answers(reference.answers, candidate.answers, suite.top)
        findings.gaps += logprob_gaps(reference.answers, candidate.answers)
        if not (reference.answers.scores or candidate.answers.scores):
            findings.notes.append("Neither server offers logprobs, so generated tokens were compared.")
    if reference.tasks_key == candidate.tasks_key:
        findings.tasks = compare_tasks(reference.tasks, candidate.tasks)
    elif candidate.tasks:
        reason = "the saved results are for other problems than these tasks; save them again with the same flags"
        findings.gaps.append(Gap("tasks", reason, "faithful"))
    judged = max(map(len, suite.prompts)) + suite.continuation_tokens
    if candidate.limit and judged < candidate.limit:
        findings.notes.append(
            f"Contexts were judged up to {judged:,} of the server's {candidate.limit:,} tokens; see --long-tokens."
        )
