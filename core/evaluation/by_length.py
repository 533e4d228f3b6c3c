"""Quality by how much context precedes a token. Damage that only long prompts meet is lost in a mean over all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kiln.core.evaluation.quality import Scores, divergences
from kiln.core.numerics.intervals import Interval, mean_interval, positive_interval

FIRST_BAND = 128
# Few samples reach the longest contexts, so a band's intervals are over spans of this many tokens.
SPAN = 32


@dataclass(frozen=True)
class Band:
    shortest: int  # tokens of context
    longest: int
    positions: int
    kl: Interval
    perplexity_ratio: Interval
    top1_agreement: Interval


def compare_by_length(pairs: Sequence[tuple[Scores, Scores]]) -> list[Band]:
    """Compare (original, candidate) pairs in bands that double in length. A thin last band joins the one before."""
    lengths = [length for original, _ in pairs for length in original.lengths]
    firsts = [start - 1 for original, _ in pairs for start in original.starts or [1] * len(original.lengths)]
    context = np.concatenate([first + np.arange(length) for first, length in zip(firsts, lengths, strict=True)])
    longest = int(context.max()) + 1
    span = np.repeat(np.arange(len(lengths)), lengths) * (longest // SPAN + 1) + context // SPAN
    kl = np.concatenate([divergences(*pair) for pair in pairs])
    loss = np.concatenate([np.subtract(a.logprobs, b.logprobs) for a, b in pairs])
    agreed = np.array([x == y for a, b in pairs for x, y in zip(a.top_tokens, b.top_tokens, strict=True)])

    starts = [0, *(FIRST_BAND << power for power in range(16) if 1.25 * (FIRST_BAND << power) <= longest)]
    bands = []
    for start, end in zip(starts, [*starts[1:], longest], strict=True):
        if not (inside := (start <= context) & (context < end)).any():
            continue
        _, units, counts = np.unique(span[inside], return_inverse=True, return_counts=True)
        kls, losses, hits = (np.bincount(units, values[inside]) for values in (kl, loss, agreed))
        figures = positive_interval(kls, counts), mean_interval(losses, counts).exp()
        bands.append(Band(start + 1, end, int(counts.sum()), *figures, mean_interval(hits, counts).within(0, 1)))
    return bands
