"""Which build of the native kernels this process runs. Does not import torch."""

import importlib
import os
import platform
from dataclasses import dataclass
from functools import cache
from types import ModuleType

from kiln.kernels.cores import thread_budget

VARIANT_VARIABLE = "KILN_KERNELS"


@dataclass(frozen=True)
class KernelChoice:
    variant: str
    threads: int
    fallback: str | None  # why this is not the fastest code that Kiln has; None if it is


def describe_choice() -> KernelChoice:
    """The variant and the threads in use. Raises ValueError for a bad KILN_KERNELS or KILN_THREADS."""
    chosen, fastest = variant(), supported_variants()[0]
    fallback = None
    if chosen != fastest:
        fallback = f"{VARIANT_VARIABLE} asks for {chosen}, though this CPU runs {fastest}"
    elif chosen == "portable":
        fallback = f"this {platform.machine()} CPU lacks AVX2, FMA or F16C"
    return KernelChoice(chosen, thread_budget(), fallback)


def supported_variants() -> tuple[str, ...]:
    """The variants this CPU can run, fastest first. The last is always "portable"."""
    return tuple(_load("portable").supported_variants())


@cache
def variant() -> str:
    """The fastest supported variant, or the one that KILN_KERNELS names. Chosen once."""
    supported = supported_variants()
    chosen = os.environ.get(VARIANT_VARIABLE) or supported[0]
    if chosen not in supported:
        raise ValueError(f"{VARIANT_VARIABLE}={chosen} cannot run on this CPU; use one of: {', '.join(supported)}")
    return chosen


@cache
def native() -> ModuleType:
    module = _load(variant())
    module.set_threads(thread_budget())
    return module


def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"kiln.kernels._{name}")
    except ModuleNotFoundError as error:
        raise ImportError("Kiln's native kernels are not built; reinstall it with a C++ compiler present") from error
