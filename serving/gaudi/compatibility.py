"""Which releases of vllm-gaudi, vLLM, the Gaudi software and torch belong together."""

import re
from dataclasses import dataclass

from kiln.core.choices import Target

Version = tuple[int, ...]


@dataclass(frozen=True)
class Stack:
    """Versions as they are installed. None is one that could not be found."""

    plugin: str
    vllm: str
    gaudi_software: str | None
    torch: str | None
    driver: str | None = None


@dataclass(frozen=True)
class Mismatch:
    text: str
    fatal: bool


# From vllm-gaudi's compatibility matrix and release notes. Plugin and vLLM share one version number.
# plugin -> the Gaudi software, and torch where it is stated
MATRIX: dict[Version, tuple[tuple[Version, ...], Version | None]] = {
    (0, 11, 2): (((1, 22, 2), (1, 23, 0)), None),
    (0, 13, 0): (((1, 23, 0),), None),
    (0, 14, 1): (((1, 23, 0),), None),
    (0, 15, 1): (((1, 23, 0),), None),
    (0, 16, 0): (((1, 23, 0),), None),
    (0, 17, 1): (((1, 23, 0), (1, 24, 0)), None),
    (0, 19, 0): (((1, 24, 0),), (2, 10)),
    (0, 19, 1): (((1, 24, 0),), (2, 10)),
    (0, 21, 0): (((1, 24, 0),), (2, 10)),
    (0, 24, 0): (((1, 24, 1),), (2, 11)),
    (0, 26, 0): (((1, 24, 1),), (2, 11)),
    (0, 30, 0): (((1, 24, 2),), (2, 13)),
    (0, 33, 0): (((1, 24, 3),), (2, 14)),
}
# The rows after this one rest on release notes alone, so nothing is refused on their word.
NEWEST_CERTAIN: Version = (0, 26, 0)
# Before this release, Intel reports corrupt batched decoding with an FP8 KV cache on Gaudi 2 (its pull request 1931).
SOUND_FP8_CACHE: Version = (0, 33, 0)
# Since this release's vLLM at the latest, Granite MoE's experts are not read under the names w1, w2 and w3.
RENAMED_EXPERTS: Version = (0, 30, 0)


def corrupts_fp8_cache(target: Target, plugin: str | None) -> bool:
    """Whether that version of vllm-gaudi corrupts an FP8 KV cache there. None counts as old."""
    return target == "gaudi2" and _numbers(plugin or "") < SOUND_FP8_CACHE


def skips_numbered_experts(plugin: str | None) -> bool:
    return _numbers(plugin or "") >= RENAMED_EXPERTS


def check_stack(stack: Stack) -> list[Mismatch]:
    """Find mismatched versions. Among known releases they are fatal; beyond NEWEST_CERTAIN they only warn."""
    plugin, newest = _numbers(stack.plugin), max(MATRIX)
    advice = (
        f"The newest known set is vllm-gaudi and vLLM {_text(newest)} on Gaudi software {_text(MATRIX[newest][0][-1])}."
    )
    if plugin not in MATRIX:
        if plugin < min(MATRIX):
            return [Mismatch(f"vllm-gaudi {stack.plugin} is older than any that Kiln knows. {advice}", True)]
        return [Mismatch(f"Kiln does not know vllm-gaudi {stack.plugin}, and will try it. {advice}", False)]

    software, torch = MATRIX[plugin]
    parts = (
        ("vLLM", stack.vllm, (plugin,), NEWEST_CERTAIN),
        ("Gaudi software", stack.gaudi_software, software, MATRIX[NEWEST_CERTAIN][0][-1]),
        ("torch", stack.torch, (torch,) if torch else (), MATRIX[NEWEST_CERTAIN][1] or ()),
    )
    mismatches = []
    for name, found, allowed, newest_known in parts:
        if not (found and allowed) or (numbers := _numbers(found)[: len(newest_known)]) in allowed:
            continue
        needs = (
            f"vllm-gaudi {stack.plugin} goes with {name} {' or '.join(map(_text, allowed))}, and {found} is installed"
        )
        if numbers > newest_known or plugin > NEWEST_CERTAIN:
            mismatches.append(
                Mismatch(f"{needs}. Kiln does not know that this cannot work, so it will be tried.", False)
            )
        else:
            mismatches.append(Mismatch(f"{needs}. Use Intel's vLLM container for that release.", True))
    if stack.driver and stack.gaudi_software and _numbers(stack.driver) != _numbers(stack.gaudi_software):
        mismatches.append(
            Mismatch(f"The host's driver is {stack.driver}, beside software {stack.gaudi_software}.", False)
        )
    return mismatches


def _numbers(version: str) -> Version:
    """A version's first three numbers. Builds append more, as in 1.24.1.482, 1.24.1-1ef9e1a and 2.11.0a0+git."""
    release = re.match(r"v?(\d+(?:\.\d+){0,2})", version)
    return (*map(int, release[1].split(".")), 0, 0)[:3] if release else (0, 0, 0)


def _text(version: Version) -> str:
    return ".".join(map(str, version))
