"""Which releases of vllm-gaudi, vLLM, the Gaudi software and torch belong together."""

from dataclasses import dataclass

from kiln.serving.gaudi.quirks import Version, version_numbers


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
# Earlier releases lack prompt logprobs or a loader for cache scales, or come with a torch that Kiln cannot use.
# plugin -> the Gaudi software, and torch where it is stated
MATRIX: dict[Version, tuple[tuple[Version, ...], Version | None]] = {
    (0, 24, 0): (((1, 24, 1),), (2, 11)),
    (0, 26, 0): (((1, 24, 1),), (2, 11)),
    (0, 30, 0): (((1, 24, 2),), (2, 13)),
    (0, 33, 0): (((1, 24, 3),), (2, 14)),
}
# The rows after this one rest on release notes alone, so nothing is refused on their word.
NEWEST_CERTAIN: Version = (0, 26, 0)


def check_stack(stack: Stack) -> list[Mismatch]:
    """Find mismatched versions. Among known releases they are fatal; beyond NEWEST_CERTAIN they only warn."""
    plugin, newest = version_numbers(stack.plugin), max(MATRIX)
    advice = (
        f"The newest known set is vllm-gaudi and vLLM {_text(newest)} on Gaudi software {_text(MATRIX[newest][0][-1])}."
    )
    if plugin not in MATRIX:
        if plugin < min(MATRIX):
            return [Mismatch(f"vllm-gaudi {stack.plugin} is too old for the gate. {advice}", True)]
        return [Mismatch(f"Kiln does not know vllm-gaudi {stack.plugin}, and will try it. {advice}", False)]

    software, torch = MATRIX[plugin]
    parts = (
        ("vLLM", stack.vllm, (plugin,), NEWEST_CERTAIN),
        ("Gaudi software", stack.gaudi_software, software, MATRIX[NEWEST_CERTAIN][0][-1]),
        ("torch", stack.torch, (torch,) if torch else (), MATRIX[NEWEST_CERTAIN][1] or ()),
    )
    mismatches = []
    for name, found, allowed, newest_known in parts:
        if not (found and allowed) or (numbers := version_numbers(found)[: len(newest_known)]) in allowed:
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
    if stack.driver and stack.gaudi_software and version_numbers(stack.driver) != version_numbers(stack.gaudi_software):
        mismatches.append(
            Mismatch(f"The host's driver is {stack.driver}, beside software {stack.gaudi_software}.", False)
        )
    return mismatches


def _text(version: Version) -> str:
    return ".".join(map(str, version))
