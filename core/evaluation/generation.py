"""Judge a server by what it generates: a reference scores each prompt with the server's tokens, in one pass.

Every token is scored after the server's own earlier ones, so one that differs does not spoil those that follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from kiln.core.errors import KilnError
from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.continuations import Continuation
from kiln.core.evaluation.quality import LOWEST_LOGPROB, score, scoring_options
from kiln.core.numerics.intervals import Interval, mean_interval, positive_interval, share_interval
from kiln.core.progress import Progress, no_progress


@dataclass(frozen=True)
class Reply:
    prompt: list[int]
    tokens: list[int]  # that a server generated after it


@dataclass(frozen=True)
class Grade:
    """The reference's logprobs at each token of one reply."""

    chosen: list[float]  # of that token
    best: list[float]  # of the token that the reference would have chosen

    @property
    def shortfall(self) -> float:
        """In nats, summed over the reply."""
        return float(np.subtract(self.best, self.chosen).sum())


@dataclass(frozen=True)
class Graded:
    tokens: int
    top1_agreement: Interval  # a token that ties with the best agrees
    shortfall: Interval  # nats a token


@dataclass(frozen=True)
class Generation:
    alone: Graded
    under_load: Graded
    over_champion: Interval | None  # the candidate's shortfall less the champion's


def replies_of(prompts: Sequence[list[int]], continuations: Sequence[Continuation], limit: int) -> list[Reply] | None:
    """Cut so that a reference of that context limit can score them, which generates one token. None without ids."""
    if not all(one.tokens for one in continuations):
        return None
    return [
        Reply(prompt, [*map(int, one.tokens[: limit - 1 - len(prompt)])])
        for prompt, one in zip(prompts, continuations, strict=True)
    ]


def grade_replies(reference: Completions, replies: Sequence[Reply], progress: Progress = no_progress) -> list[Grade]:
    if not scoring_options(reference, 1):
        raise KilnError("The reference gives no logprobs for a prompt. Name a vLLM that does with --reference-url.")
    texts, starts = [[*one.prompt, *one.tokens] for one in replies], tuple(len(one.prompt) for one in replies)
    scores = score(
        reference, texts, lambda done, total, _: progress(done, total, "continuations scored"), starts=starts
    )
    best = [max(table.values()) for table in scores.likeliest]
    if any(logprob <= LOWEST_LOGPROB for logprob in best):  # every token would tie with it, and so agree
        raise KilnError("The reference computes NaN, so it can judge nothing. Read its log, or name another.")
    return [Grade(scores.logprobs[at:end], best[at:end]) for at, end in pairwise(accumulate(scores.lengths, initial=0))]


def summarise_grades(grades: Sequence[Grade]) -> Graded:
    counts = [len(one.best) for one in grades]
    hits = [int(np.greater_equal(one.chosen, one.best).sum()) for one in grades]
    # Replies that all agree show no spread, and yet prove no more than as many independent tokens would.
    spread, least = mean_interval(hits, counts).within(0, 1), share_interval(sum(hits), sum(counts))
    agreement = Interval(spread.value, min(spread.low, least.low), max(spread.high, least.high))
    return Graded(sum(counts), agreement, positive_interval([one.shortfall for one in grades], counts))


def added_shortfall(candidate: Sequence[Grade], champion: Sequence[Grade]) -> Interval:
    """The difference in nats a token, paired by prompt."""
    pairs = zip(candidate, champion, strict=True)
    differences = [ours.shortfall / len(ours.best) - theirs.shortfall / len(theirs.best) for ours, theirs in pairs]
    return mean_interval(differences, np.ones(len(differences)))
