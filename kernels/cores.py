"""How much of the machine this process may use: CPU affinity, and the quota of its container or service."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

THREADS_VARIABLE = "KILN_THREADS"
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # cgroup v2, v1


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def thread_budget(root: Path = Path("/")) -> int:
    """How many threads to run: KILN_THREADS, or what affinity and quota leave. More would be throttled mid-step."""
    if requested := os.environ.get(THREADS_VARIABLE):
        if not requested.isdecimal() or int(requested) < 1:
            raise ValueError(f"{THREADS_VARIABLE} must be a positive whole number, not {requested!r}")
        return int(requested)
    return max(1, int(min(len(allowed_cpus()), quota_in_cores(root))))


def quota_in_cores(root: Path = Path("/")) -> float:
    """The tightest CPU quota of this process's control group and its ancestors; infinite if there is none."""
    tightest = math.inf
    for group in _control_groups(root):
        for files in _QUOTA_FILES:
            quota, _, period = " ".join(_read(group / name) for name in files).partition(" ")
            if quota.isdecimal() and period.isdecimal():  # no limit reads "max" or -1
                tightest = min(tightest, int(quota) / int(period))
    return tightest


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's CPU groups and their ancestors. A container often sees its own at the top."""
    for line in _read(root / "proc/self/cgroup").splitlines() or ["0::/"]:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount, group = root / "sys/fs/cgroup" / ("cpu" if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / folder for folder in (group, *group.parents))


def _read(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""
