"""Set a server's concurrent continuations beside its single ones.

On a card a batch rounds otherwise than one request, and one flipped rounding changes all later tokens. So the two are
compared only up to the step at which they part, and by statistics that leave room for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kiln.core.evaluation.continuations import Continuation, steps_in_common
from kiln.core.numerics.divergence import estimate_kl
from kiln.core.numerics.intervals import Interval, positive_interval, share_interval

# A sound continuation may part at once too, at a step that rounding has moved far. One step must not decide the check.
LEAST_STEPS = 4


@dataclass(frozen=True)
class UnderLoad:
    agreement: Interval  # share of the compared steps that agree
    kl: Interval | None  # None without logprobs


def compare_under_load(alone: Sequence[Continuation], together: Sequence[Continuation], top: int) -> UnderLoad | None:
    """None if nothing was generated."""
    agreed, parted, kls = 0, 0, []
    for single, batched in zip(alone, together, strict=True):
        same, parts = steps_in_common(single, batched)
        agreed, parted = agreed + same, parted + parts
        steps = zip(single.likeliest[: same + 1], batched.likeliest, strict=False)
        if single.tokens and (found := [estimate_kl(p, q, top) for p, q in steps]):
            # A corrupt continuation parts at once. Weighted by steps, it would vanish among the sound ones.
            kls.append(sum(found) / max(len(found), LEAST_STEPS))
    if not agreed + parted:
        return None
    kl = positive_interval(kls, np.ones(len(kls))) if len(kls) > 1 else None
    return UnderLoad(share_interval(agreed, agreed + parted), kl)
