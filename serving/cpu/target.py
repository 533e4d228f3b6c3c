"""The Gaudi whose rounding this server rehearses."""

import os

from kiln.kernels.fp8 import LIMITS
from kiln.serving.cpu.settings import TARGET_VARIABLE


def fp8_limit() -> float:
    target = os.environ.get(TARGET_VARIABLE, "")
    if target not in LIMITS:
        raise ValueError(f"{TARGET_VARIABLE} must be {' or '.join(LIMITS)}, not {target!r}")
    return LIMITS[target]
