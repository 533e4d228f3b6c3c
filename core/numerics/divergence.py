"""KL divergence between two distributions of which only the likeliest tokens are known."""

import math
from collections.abc import Mapping

Logprobs = Mapping[str, float]

# Servers round to float32, so a smaller remainder is noise.
LEAST_MASS = 1e-7
LEAST_COMPARED = 3  # tokens, for a variance
LARGEST_ERROR = 4.0  # nats. Beyond it the square overstates, and the lower bound tells enough


def estimate_kl(original: Logprobs, candidate: Logprobs, top: int) -> float:
    """The full KL(original || candidate): the least that it can be, and what the unlisted tokens add to that.

    For small errors, KL is half the variance of the errors in the logits. The unlisted tokens' errors are taken to
    vary as those of the listed ones do.
    """
    least, shared = least_kl(original, candidate, top), original.keys() & candidate.keys()
    if len(shared) < LEAST_COMPARED:
        return least
    errors = [max(-LARGEST_ERROR, min(original[token] - candidate[token], LARGEST_ERROR)) for token in shared]
    mean, unlisted = math.fsum(errors) / len(errors), 1 - math.fsum(math.exp(original[token]) for token in shared)
    return least + max(unlisted, 0) * math.fsum((error - mean) ** 2 for error in errors) / (len(errors) - 1) / 2


def least_kl(original: Logprobs, candidate: Logprobs, top: int) -> float:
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
