"""The launchers of the 1Cat-vLLM-Gaudi fork, and which of them this host has."""

from dataclasses import dataclass

from kiln.serving.engine_python import package_folders


@dataclass(frozen=True)
class Launcher:
    layouts: tuple[tuple[int, int], ...]  # tensor and pipeline parallel sizes
    loads_original: bool  # the published checkpoint; if not, a bundle's rank files
    note: str


LAUNCHERS = {  # by model_type, which also names the fork's entry point
    "deepseek_v4": Launcher(
        ((2, 1),), True, "The fork's V4 launcher loads the published checkpoint, and converts it at every start."
    ),
    "deepseek_v41": Launcher(
        ((4, 1), (2, 2)),
        False,
        "Kiln follows the fork's prepared layout, but the fork's loader has not been run on Kiln's files.",
    ),
}


def installed_launchers() -> list[str]:
    """The families whose entry points vLLM's Python has. The fork's version says nothing: it may be 0.0.0."""
    folders = [folder / "entrypoints" for folder in package_folders("vllm_gaudi")]
    return [family for family in LAUNCHERS if any((folder / f"{family}.py").is_file() for folder in folders)]
