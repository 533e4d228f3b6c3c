"""Run a command, and take its time and the peak memory of all its processes together."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

POLL_S = 0.5
KILN = [sys.executable, "-P", "-m", "kiln.cli.main"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_gb: float  # the sum of proportional set sizes, so a library that several processes map counts once
    result: dict[str, Any]  # the JSON object that the command printed


def run_measured(command: list[str], env: dict[str, str] | None = None, statuses: tuple[int, ...] = (0,)) -> Measured:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, stderr=errors, env=os.environ | (env or {}))
        while process.poll() is None:
            peak = max(peak, _tree_bytes(process))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(POLL_S)
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if process.returncode not in statuses:
            raise SystemExit(f"{' '.join(command)} ended with status {process.returncode}:\n{errors.read()[-3000:]}")
        return Measured(seconds, peak / 1e9, json.loads(output.read()))


def run_kiln(home: Path, *arguments: object, statuses: tuple[int, ...] = (0,)) -> Measured:
    return run_measured([*KILN, "run", "--json", *map(str, arguments)], {"KILN_HOME": str(home)}, statuses)


def stage_seconds(run: Measured) -> dict[str, float]:
    return {name: stage["seconds"] for name, stage in run.result["stages"].items()}


def report(name: str, figure: float, unit: str, *, at_most: float | None = None, at_least: float | None = None) -> bool:
    """Print a figure beside its goal, and say whether it is met."""
    met = (at_most is None or figure <= at_most) and (at_least is None or figure >= at_least)
    goal = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}" if at_least is not None else ""
    print(f"{name:<52} {figure:8.2f} {unit:<5} {goal}{'' if met else '  MISSED'}", flush=True)
    return met


def _tree_bytes(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_full_info().pss
    return total
