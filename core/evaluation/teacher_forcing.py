"""Make a server decode along the original's continuations, so that two servers are scored at the same tokens.

A prompt's attention is BF16, so its logprobs never meet the KV cache's scales. No request can force a token while
decoding, so wherever the server leaves the path, it is started again just past that step.
"""

from collections.abc import Sequence

from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.continuations import Continuation, continue_greedily, steps_in_common
from kiln.core.evaluation.quality import NEGLIGIBLE_KL, Likeliest
from kiln.core.numerics.divergence import estimate_kl
from kiln.core.numerics.intervals import Interval, positive_interval
from kiln.core.progress import Progress, no_progress

STRETCH = 16  # tokens asked for at a restart. Those after the server parts are wasted
STEPS_PER_RESTART = 4  # bounds the requests to a wrecked server, which parts at every step

Decoded = dict[int, Likeliest]  # by step of the path. The first step of a request is a prefill, and is left out


def decoded_on_path(path: Continuation, own: Continuation, start: int = 0) -> tuple[Decoded, int]:
    """The steps that `own`, begun at step `start`, decoded on the path, and the step after the last of them."""
    if not (path.tokens and own.tokens):
        return {}, len(path.tokens)
    same, _ = steps_in_common(Continuation("", path.tokens[start:]), own)
    steps = min(same + 1, len(own.tokens), len(path.tokens) - start)
    return dict(enumerate(own.likeliest[1:steps], start + 1)), start + steps


def decode_along(
    server: Completions,
    prompts: Sequence[list[int]],
    paths: Sequence[Continuation],
    own: Sequence[Continuation],
    top: int,
    progress: Progress = no_progress,
) -> list[Decoded]:
    """`own` are this server's continuations of the prompts, which give each path's first stretch."""
    found: list[Decoded] = []
    for prompt, path, first in zip(prompts, paths, own, strict=True):
        progress(len(found), len(prompts), "continuations followed")
        decoded, at = decoded_on_path(path, first)
        for _ in range(len(path.tokens) // STEPS_PER_RESTART):
            if (left := len(path.tokens) - at) < 2:
                break
            (stretch,) = continue_greedily(server, [[*prompt, *map(int, path.tokens[:at])]], min(left, STRETCH), top)
            more, at = decoded_on_path(path, stretch, at)
            decoded |= more
        found.append(decoded)
    return found


def decoding_kl_ratio(
    paths: Sequence[Continuation], candidate: Sequence[Decoded], champion: Sequence[Decoded], top: int
) -> Interval | None:
    """The candidate's KL from the original over the champion's, at the steps that both decoded. None if too few."""
    sums = []
    for path, *sides in zip(paths, candidate, champion, strict=True):
        if steps := [step for step in range(len(path.likeliest)) if all(step in side for side in sides)]:
            sums.append(
                [sum(estimate_kl(path.likeliest[at], side[at], top) + NEGLIGIBLE_KL for at in steps) for side in sides]
            )
    return positive_interval(*zip(*sums, strict=True)) if len(sums) > 1 else None
