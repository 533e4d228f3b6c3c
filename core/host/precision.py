"""Whether this CPU multiplies faster in BF16 than in float32."""

from pathlib import Path

from kiln.core.choices import Precision

LEAST_WIDTH = 512  # narrower products gain nothing


def multiplies_in_bf16(choice: Precision, hidden: int, cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """AMX always gains. AVX512-BF16 doubles the speed of AMD's cores, and is slower than float32 on Intel's."""
    if choice != "auto":
        return choice == "bf16"
    words = set(cpuinfo.read_text().split())
    return hidden >= LEAST_WIDTH and ("amx_bf16" in words or {"avx512_bf16", "AuthenticAMD"} <= words)
