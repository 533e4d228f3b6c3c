"""How far a trial is from passing, as a factor on its KL."""

import math

from kiln.core.evaluation.checks import Check


def excess(checks: list[Check]) -> float:
    """The KL over that at which the tightest check would just pass. Intervals count, and shrink with the loss."""
    return max(map(_excess, checks), default=math.inf)


def _excess(check: Check) -> float:
    sign, bar = 1 if check.bound == "at most" else -1, check.limit if check.rules_out is None else check.rules_out
    worst = max(sign * end for end in (check.interval if check.has_interval and check.interval else (check.figure,)))
    ideal = 0 if check.key == "gate.max_champion_kl_ratio" else sign * check.ideal
    pairs = (worst - ideal, sign * bar - ideal), (sign * check.figure - ideal, sign * check.limit - ideal)
    if math.isnan(check.figure) or any(room <= 0 < loss for loss, room in pairs):
        return math.inf
    used = max(max(loss, 0) / room if room > 0 else 0 for loss, room in pairs)
    return used**2 if sign < 0 else used  # disagreement grows as the root of the KL
