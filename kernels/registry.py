"""Which build of the native kernels this process runs, and on how many threads. Does not import torch."""

import importlib
import math
import os
from functools import cache
from pathlib import Path
from types import ModuleType

VARIANT_VARIABLE = "KILN_KERNELS"
THREADS_VARIABLE = "KILN_THREADS"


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


def thread_budget(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """KILN_THREADS, or the cores that CPU affinity and the container's quota leave to this process."""
    if requested := os.environ.get(THREADS_VARIABLE):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(f"{THREADS_VARIABLE} must be a positive whole number, not {requested!r}")
        return int(requested)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(cores, _quota_in_cores(cgroup))))


def _quota_in_cores(cgroup: Path) -> float:
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        try:
            quota, period = " ".join((cgroup / name).read_text() for name in files).split()
        except (OSError, ValueError):
            continue
        return int(quota) / int(period) if quota.isdecimal() else math.inf  # no limit reads "max" or -1
    return math.inf


def _load(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"kiln.kernels._{name}")
    except ModuleNotFoundError as error:
        raise ImportError("Kiln's native kernels are not built; reinstall it with a C++ compiler present") from error
