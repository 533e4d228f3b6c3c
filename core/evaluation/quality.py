"""How closely a candidate follows the original, on the same tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kiln.core.errors import KilnError
from kiln.core.evaluation.client import Completions
from kiln.core.progress import Progress, no_progress

# vLLM's stand-in for minus infinity, which JSON cannot carry. It also keeps every figure finite.
LOWEST_LOGPROB = -9999.0
LARGEST_EXPONENT = 700.0


@dataclass(frozen=True)
class Scores:
    """One entry for each position after a sample's first, with the samples end to end."""

    logprobs: list[float]  # of the token that the text really has
    top_tokens: list[int]  # the token that the model would have chosen


@dataclass(frozen=True)
class Quality:
    positions: int
    original_perplexity: float
    candidate_perplexity: float
    perplexity_ratio: float
    top1_agreement: float


def score(server: Completions, samples: Sequence[list[int]], progress: Progress = no_progress) -> Scores:
    scores = Scores([], [])
    for done, tokens in enumerate(samples):
        progress(done, len(samples), "samples scored")
        positions = server.complete(tokens, max_tokens=1, prompt_logprobs=1).get("prompt_logprobs") or []
        if len(positions) != len(tokens):
            raise KilnError(f"The server gave logprobs for {len(positions)} of a prompt's {len(tokens)} tokens.")
        for token, offered in zip(tokens[1:], positions[1:], strict=True):
            logprobs = {int(key): _sane(entry["logprob"]) for key, entry in offered.items()}
            scores.logprobs.append(logprobs[token])
            # BF16 logits often tie; the lower id wins, as in greedy decoding.
            scores.top_tokens.append(max(sorted(logprobs), key=logprobs.__getitem__))
    return scores


def _sane(logprob: float | None) -> float:
    """A broken model's NaN, which arrives as null, counts as the worst score there is."""
    return logprob if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def compare(original: Scores, candidate: Scores) -> Quality:
    positions = len(original.logprobs)
    before, after = (-math.fsum(scores.logprobs) / positions for scores in (original, candidate))
    agreed = sum(a == b for a, b in zip(original.top_tokens, candidate.top_tokens, strict=True))
    return Quality(positions, _exp(before), _exp(after), _exp(after - before), agreed / positions)


def _exp(loss: float) -> float:
    return math.exp(min(loss, LARGEST_EXPONENT))
