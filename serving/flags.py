"""Read vLLM's command line as vLLM does: `--a-b 1`, `--a_b 1` and `--a-b=1` are the same, and the last one counts."""

import math
from collections.abc import Sequence

CACHE_FLAG, LENGTH_FLAG = "--kv-cache-dtype", "--max-model-len"
PP_FLAGS, DP_FLAGS = ("--pipeline-parallel-size", "-pp"), ("--data-parallel-size", "-dp")
_SIZES = (("--tensor-parallel-size", "-tp"), PP_FLAGS, DP_FLAGS)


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
    """Drop these flags, each with its one value."""
    before = ["", *command][:-1]
    pairs = zip(before, command, strict=True)
    return [word for last, word in pairs if flag_name(word) not in names and last.replace("_", "-") not in names]


def count_cards(command: Sequence[str]) -> int:
    return math.prod(flag_number(command, *names) or 1 for names in _SIZES)
