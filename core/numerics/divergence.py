"""KL divergence between two distributions of which only the likeliest tokens are known."""

import math
from collections.abc import Mapping

Logprobs = Mapping[str, float]

# Servers round to float32, so a smaller remainder is noise.
LEAST_MASS = 1e-7


def kl_from_top(original: Logprobs, candidate: Logprobs, top: int) -> float:
    """The least KL(original || candidate) that agrees with what is known; exact if all tokens are.

    Each holds its `top` likeliest tokens, and perhaps others. A token that the candidate does not list is no likelier
    than the last of its top: without that bound, two models with no likely token in common would look alike.
    """
    if not (original and candidate):
        return 0.0
    ceiling = sorted(candidate.values(), reverse=True)[:top][-1]
    divergence, p_left, q_left, unlisted = 0.0, 1.0, 1.0, []
    for token, log_p in original.items():
        if (log_q := candidate.get(token)) is None:
            unlisted.append(log_p)
        else:
            p = math.exp(log_p)
            divergence, p_left, q_left = divergence + p * (log_p - log_q), p_left - p, q_left - math.exp(log_q)
    # The rest of the candidate's mass does least harm when it is spread as the original's is, up to the ceiling.
    for log_p in sorted(unlisted, reverse=True):
        if log_p + math.log(max(q_left, LEAST_MASS) / max(p_left, LEAST_MASS)) <= ceiling:
            break
        p = math.exp(log_p)
        divergence, p_left, q_left = divergence + p * (log_p - ceiling), p_left - p, q_left - math.exp(ceiling)
    p_left, q_left = max(p_left, LEAST_MASS), max(q_left, LEAST_MASS)
    return max(divergence + p_left * math.log(p_left / q_left), 0.0)
