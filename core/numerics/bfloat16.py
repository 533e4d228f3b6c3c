"""BF16 rounding of plain floats, for code that should not wait for torch to load."""

import math
import struct

BF16_MAX = float.fromhex("0x1.fep127")
_OVERFLOW = float.fromhex("0x1.ffp127")  # half a step above the largest value


def round_to_bf16(value: float) -> float:
    """Round to nearest even by way of float32, as torch does."""
    if math.isnan(value):
        return value
    if abs(value) >= _OVERFLOW:
        return math.copysign(math.inf, value)
    (bits,) = struct.unpack("<I", struct.pack("<f", value))
    bits += 0x7FFF + (bits >> 16 & 1)
    return float(struct.unpack("<f", struct.pack("<I", bits & 0xFFFF0000))[0])
