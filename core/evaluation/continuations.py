"""Greedy continuations. Scoring a prompt never decodes, so only these exercise decoding and its KV cache."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.quality import Likeliest, read_likeliest
from kiln.core.numerics.divergence import estimate_kl
from kiln.core.numerics.intervals import Interval, positive_interval, share_interval
from kiln.core.progress import Progress, no_progress

# For a server that gives only text: pieces about as long as tokens, in any script.
_PIECE = re.compile(r"\s*(?:[A-Za-z]+|\S)|\s+")


@dataclass(frozen=True)
class Continuation:
    text: str
    tokens: list[str] = field(default_factory=list)  # ids, where the server gives them
    likeliest: list[Likeliest] = field(default_factory=list)


@dataclass(frozen=True)
class Greedy:
    """How two models' continuations compare, each up to the step at which they part."""

    continuations: int
    diverged: Interval  # share of them that part
    agreement: Interval  # share of the compared steps that agree
    steps_together: float  # the mean
    kl: Interval | None  # over the compared steps after the first, which is a prefill


def continue_greedily(
    server: Completions,
    prompts: Sequence[list[int]],
    length: int,
    top: int,
    progress: Progress = no_progress,
    concurrency: int = 1,
) -> list[Continuation]:
    """Continue each prompt. With one request at a time, batching cannot change a result between runs."""
    options = server.optional(ignore_eos=True, return_token_ids=True, logprobs=top)
    options |= server.optional(return_tokens_as_token_ids=True) if "logprobs" in options else {}

    def continued(prompt: list[int]) -> Continuation:
        choice = server.complete(prompt, max_tokens=length, **options)
        likeliest = [read_likeliest(step) for step in (choice.get("logprobs") or {}).get("top_logprobs") or []]
        return Continuation(str(choice.get("text") or ""), [*map(str, choice.get("token_ids") or [])], likeliest)

    found: list[Continuation] = []
    pool = ThreadPoolExecutor(concurrency)
    try:
        for request in [pool.submit(continued, prompt) for prompt in prompts]:
            progress(len(found), len(prompts), "samples continued" + " under load" * (concurrency > 1))
            found.append(request.result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # requests in flight end when the server is stopped
    return found


def steps_in_common(original: Continuation, candidate: Continuation) -> tuple[int, bool]:
    """How many steps agree, and whether the two then part."""
    has_ids = original.tokens and candidate.tokens
    ours, theirs = (one.tokens if has_ids else _PIECE.findall(one.text) for one in (original, candidate))
    same = next((step for step, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    return (min(len(ours), len(theirs)), len(ours) != len(theirs)) if same is None else (same, True)


def compare_continuations(original: list[Continuation], candidate: list[Continuation], top: int) -> Greedy | None:
    """Compare pair by pair. None if neither server generated anything."""
    pairs = list(zip(original, candidate, strict=True))
    outcomes = [steps_in_common(*pair) for pair in pairs]
    agreed, parted = (sum(outcome[column] for outcome in outcomes) for column in (0, 1))
    if not agreed + parted:
        return None
    decoded = [
        [estimate_kl(p, q, top) for p, q in zip(a.likeliest[1 : same + 1], b.likeliest[1 : same + 1], strict=False)]
        for (a, b), (same, _) in zip(pairs, outcomes, strict=True)
        if a.tokens and b.tokens
    ]
    decoded = [steps for steps in decoded if steps]
    kl = positive_interval([*map(sum, decoded)], [*map(len, decoded)]) if len(decoded) > 1 else None
    diverged, agreement = share_interval(parted, len(pairs)), share_interval(agreed, agreed + parted)
    return Greedy(len(pairs), diverged, agreement, agreed / len(pairs), kl)
