"""From one largest magnitude to one scale, with a card's BF16 roundings. A scale means `real = fp8 * scale`."""

import math
from typing import Literal

from kiln.core.errors import KilnError
from kiln.core.numerics.bfloat16 import round_to_bf16
from kiln.core.numerics.devices import DeviceProfile

# INC's names for what is done to `maxabs / (fp8_max * backoff)`. The last two ignore it.
Rounding = Literal["identity", "pow2", "hw_aligned", "hw_aligned_fixed", "scale_unit"]
FIXED_ROUNDINGS = ("hw_aligned_fixed", "scale_unit")

# The share of the FP8 range that the measured maximum may fill.
ACTIVATION_BACKOFF = 0.25
WEIGHT_BACKOFF = 0.5

# The smallest normal float32 and its reciprocal: between them, a scale and its inverse are both finite and not zero.
SCALE_FLOOR = 2.0**-126
SCALE_CEILING = 2.0**126


def range_factor(backoff: float, device: DeviceProfile) -> float:
    """The rounded reciprocal that cards multiply a range by. Dividing gives other scales near powers of two."""
    return round_to_bf16(1 / (device.fp8_max * backoff))


def scale_for(maxabs: float, rounding: Rounding, backoff: float, device: DeviceProfile) -> float:
    held = round_to_bf16(maxabs)
    if not 0 <= held < math.inf:
        raise KilnError(f"Cannot derive a scale from a largest magnitude of {maxabs}. Check the model for overflow.")
    if rounding == "scale_unit":
        return 1.0
    aligned = device.aligned_exponents
    if rounding == "hw_aligned_fixed":
        return 2.0 ** aligned[-1]
    raw = max(round_to_bf16(held * range_factor(backoff, device)), SCALE_FLOOR)
    if rounding == "identity":
        return raw
    # The logarithm is BF16 too, so a value just above a power of two can round down to it.
    exponent = math.ceil(round_to_bf16(math.log2(raw)))
    if rounding == "hw_aligned":
        exponent = min(max(aligned.step * math.ceil(exponent / aligned.step), aligned[0]), aligned[-1])
    return 2.0**exponent


def scale_product(first: float, second: float) -> float:
    """The scale of a matrix product's result."""
    return min(max(round_to_bf16(first * second), SCALE_FLOOR), SCALE_CEILING)
