"""How closely a candidate follows the original, on the same tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kiln.core.errors import KilnError
from kiln.core.evaluation.client import Completions
from kiln.core.numerics.divergence import estimate_kl
from kiln.core.numerics.intervals import Interval, mean_interval, positive_interval
from kiln.core.progress import Progress, no_progress

# vLLM's stand-in for minus infinity, which JSON cannot carry. It also keeps every figure finite.
LOWEST_LOGPROB = -9999.0
LARGEST_EXPONENT = 700.0
TOKEN_ID_PREFIX = "token_id:"
# Added to each token's KL before two are set in ratio: between two negligible ones a ratio means nothing.
NEGLIGIBLE_KL = 1e-3

Likeliest = dict[str, float]  # a token's id, or else its text -> logprob


@dataclass(frozen=True)
class Scores:
    """A model's scores of samples, end to end: one entry for each position that counts."""

    logprobs: list[float]  # of the token that the text really has
    top_tokens: list[int | str]  # the token that the model would have chosen
    likeliest: list[Likeliest] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # positions in each sample
    top: int = 1  # how many of the likeliest were asked for
    starts: tuple[int, ...] = ()  # each sample's first token that counts; without them, its second

    def add(self, positions: Sequence[tuple[float, Likeliest]]) -> None:
        """One more sample."""
        self.lengths.append(len(positions))
        for logprob, likeliest in positions:
            self.logprobs.append(logprob)
            self.likeliest.append(likeliest)
            # BF16 logits often tie; the lower id wins, as in greedy decoding.
            best = max(sorted(likeliest, key=lambda token: (len(token), token)), key=likeliest.__getitem__)
            self.top_tokens.append(int(best) if best.isdecimal() else best)

    def by_sample(self, values: Sequence[float] | NDArray[Any]) -> NDArray[np.float64]:
        """Sums of one value for each position."""
        return np.add.reduceat(np.asarray(values, float), np.cumsum([0, *self.lengths[:-1]]))

    @property
    def counts(self) -> list[int]:
        return self.lengths or [len(self.logprobs)]

    @property
    def perplexity(self) -> float:
        return _exp(-math.fsum(self.logprobs) / len(self.logprobs))


@dataclass(frozen=True)
class ExactScores(Scores):
    """Scores from a simulation, which sees the whole vocabulary."""

    kl: list[float] = field(default_factory=list)  # from the original


@dataclass(frozen=True)
class Quality:
    positions: int
    original_perplexity: float
    candidate_perplexity: float
    perplexity_ratio: float
    top1_agreement: float
    kl: float | None = None  # nats a token
    intervals: dict[str, Interval] = field(default_factory=dict)  # by the names above


def scoring_options(server: Completions, top: int) -> dict[str, Any] | None:
    """How to ask this server for a prompt's logprobs: vLLM's way, or OpenAI's. None if it offers neither."""
    if not server.takes_tokens:  # two servers might cut a text differently
        return None
    echo = {"echo": True, "logprobs": top}
    for options in ({"prompt_logprobs": top}, echo):
        if server.optional(**options) == options:
            asked = options | (server.optional(return_tokens_as_token_ids=True) if options is echo else {})
            if len(read_positions(server.complete([32, 33, 34], max_tokens=1, **asked), [32, 33, 34])) == 2:
                return asked
    return None


def score(
    server: Completions,
    samples: Sequence[list[int]],
    progress: Progress = no_progress,
    top: int = 1,
    starts: tuple[int, ...] = (),
) -> Scores:
    if (options := scoring_options(server, top)) is None:
        raise KilnError("The server gives no logprobs for a prompt.")
    scores = Scores([], [], top=top, starts=starts)
    for done, tokens in enumerate(samples):
        progress(done, len(samples), "samples scored")
        positions = read_positions(server.complete(tokens, max_tokens=1, **options), tokens)
        if len(positions) != len(tokens) - 1:
            raise KilnError(f"The server gave logprobs for {len(positions) + 1} of a prompt's {len(tokens)} tokens.")
        scores.add(positions[starts[done] - 1 :] if starts else positions)
    return scores


def read_likeliest(offered: dict[str, float | None] | None) -> Likeliest:
    """Read an entry of OpenAI's `top_logprobs`. Text is marked, lest the token "7" pass for an id."""
    return {
        token.removeprefix(TOKEN_ID_PREFIX) if token.startswith(TOKEN_ID_PREFIX) else f"'{token}": _sane(logprob)
        for token, logprob in (offered or {}).items()
    }


def read_positions(choice: dict[str, Any], tokens: list[int]) -> list[tuple[float, Likeliest]]:
    """For each position after the first: the logprob of its token, and the likeliest ones."""
    try:
        if listed := choice.get("prompt_logprobs"):
            tables = [{key: _sane(entry["logprob"]) for key, entry in offered.items()} for offered in listed[1:]]
            return [(table[str(token)], table) for token, table in zip(tokens[1:], tables, strict=True)]
        echoed = choice["logprobs"]
        pairs = zip(echoed["token_logprobs"][1 : len(tokens)], echoed["top_logprobs"][1 : len(tokens)], strict=True)
        return [(_sane(logprob), read_likeliest(offered)) for logprob, offered in pairs if offered]
    except (KeyError, TypeError, ValueError, AttributeError):
        return []


def _sane(logprob: float | None) -> float:
    """A finite logprob. A broken model's NaN, which arrives as null, counts as the worst score there is."""
    return min(logprob, 0.0) if logprob is not None and logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def divergences(original: Scores, candidate: Scores) -> NDArray[np.float64]:
    """The KL at each position."""
    if isinstance(candidate, ExactScores):
        return np.array(candidate.kl)
    pairs = zip(original.likeliest, candidate.likeliest, strict=True)
    return np.array([estimate_kl(before, after, candidate.top) for before, after in pairs])


def compare(original: Scores, candidate: Scores) -> Quality:
    positions, counts = len(original.logprobs), original.counts
    before, after = (-math.fsum(scores.logprobs) / positions for scores in (original, candidate))
    agreed = [a == b for a, b in zip(original.top_tokens, candidate.top_tokens, strict=True)]
    intervals = {
        "perplexity_ratio": perplexity_ratio(original, candidate),
        "top1_agreement": mean_interval(original.by_sample(agreed), counts).within(0, 1),
    }
    if original.likeliest or isinstance(candidate, ExactScores):
        intervals["kl"] = positive_interval(original.by_sample(divergences(original, candidate)), counts)
    kl = intervals["kl"].value if "kl" in intervals else None
    intervals = intervals if original.lengths else {}  # they are over samples
    return Quality(positions, _exp(before), _exp(after), _exp(after - before), sum(agreed) / positions, kl, intervals)


def perplexity_ratio(reference: Scores, candidate: Scores) -> Interval:
    losses = np.subtract(reference.logprobs, candidate.logprobs)
    return mean_interval(reference.by_sample(losses), reference.counts).exp()


def _exp(loss: float) -> float:
    return math.exp(min(loss, LARGEST_EXPONENT))
