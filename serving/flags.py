"""Read vLLM's command line as vLLM does: `--a-b 1`, `--a_b 1` and `--a-b=1` are the same, and the last one counts."""

import math
import re
from collections.abc import Sequence

CACHE_FLAG, LENGTH_FLAG = "--kv-cache-dtype", "--max-model-len"
PP_FLAGS, DP_FLAGS = ("--pipeline-parallel-size", "-pp"), ("--data-parallel-size", "-dp")
_SIZES = (("--tensor-parallel-size", "-tp"), PP_FLAGS, DP_FLAGS)
# A list of what is known to be harmless: vLLM has many flags that load code, and takes any prefix of a flag's name.
HARMLESS_FLAGS = frozenset(
    f"--{prefix}{name}"
    for prefix in ("", "no-")
    for name in (
        *("enforce-eager", "async-scheduling", "enable-prefix-caching", "enable-chunked-prefill", "disable-log-stats"),
        *("gpu-memory-utilization", "max-num-batched-tokens", "block-size", "seed", "max-logprobs"),
        *("num-gpu-blocks-override", "kv-cache-memory-bytes", "disable-sliding-window", "long-prefill-token-threshold"),
    )
)
# Without one of these, a bundle is not the model that was judged with it.
DECIDING_FLAGS = (
    *("--dtype", "--kv-cache-dtype", "--kv-cache-dtype-skip-layers", "--quantization", "-q"),
    *("--hf-overrides", "--disable-sliding-window", "--model-impl"),
)


def flag_name(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def flag_value(command: Sequence[str], *names: str) -> str | None:
    values = [
        word.partition("=")[2] or following
        for word, following in zip(command, [*command, ""][1:], strict=True)
        if flag_name(word) in names
    ]
    return values[-1] if values else None


def flag_number(command: Sequence[str], *names: str) -> int | None:
    value = flag_value(command, *names) or ""
    return int(value) if value.isdecimal() else None


def without_flags(command: Sequence[str], *names: str) -> list[str]:
    """Drop these flags, each with its values."""
    kept, is_dropped = [], False
    for before, word in zip(["", *command], command, strict=False):
        if word.startswith("-") and before.replace("_", "-") not in names:  # a first value may begin so, as a key can
            is_dropped = flag_name(word) in names
        kept += [] if is_dropped else [word]
    return kept


def without_paths(words: Sequence[str]) -> list[str]:
    """PATH stands for each value that may name a folder of this host, be it inside JSON."""
    return [re.sub(r"^(-[\w.-]+=)?.*/.*", r"\1PATH", word, flags=re.DOTALL) for word in words]


def risky_flags(words: Sequence[str]) -> list[str]:
    flags = (flag_name(word) for word in words if word.startswith("-"))
    return [flag for flag in flags if flag not in HARMLESS_FLAGS]


def count_cards(command: Sequence[str]) -> int:
    return math.prod(flag_number(command, *names) or 1 for names in _SIZES)
