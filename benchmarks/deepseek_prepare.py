"""Plan DeepSeek V4.1 at its published size, and prepare a V4 at its published widths: time, memory, and a resume.

    .venv/bin/python benchmarks/deepseek_prepare.py [plan] [prepare] [resume] [--layers 5] [--folder DIR]

Weights are random. `prepare` needs twice the checkpoint's size on disk: 3.6 GB for each layer, and 2.1 GB. The exit
status is 1 if a goal is missed.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from deepseek_synthetic import v4_flash, v41_flash, write_synthetic
from processes import KILN, report, run_kiln, stage_seconds

from kiln.core.bundle.manifest import read_manifest
from kiln.core.checkpoint.deepseek.plan import plan_stages
from kiln.core.models.deepseek_v4 import V4Checkpoint

LAYOUT = ("--tp", "2", "--pp", "2", "--target", "gaudi2")
SMALL_LAYERS = 2


def plan(folder: Path) -> bool:
    tensors, size = write_synthetic(source := folder / "hollow", v41_flash(), hollow=True)
    print(f"V4.1: {tensors:,} tensors, {size / 1e9:.0f} GB")
    start = time.perf_counter()
    plan_stages(V4Checkpoint(source).catalog, 2, 2)
    met = report("every header checked, every rank's tensors planned", time.perf_counter() - start, "s", at_most=10)
    for name in ("with its headers", "from the index alone"):
        run = run_kiln(folder / "home", "--model", source, "--until", "plan", *LAYOUT)
        met &= report(f"the stage plan, {name}", stage_seconds(run)["plan"], "s", at_most=10)
        report("  the whole command, with Prefect's start", run.seconds, "s")
        for path in source.glob("*.safetensors"):
            path.unlink()
    return met


def prepare(folder: Path, layers: int) -> bool:
    rates, met = [], True
    for depth in (SMALL_LAYERS, layers):
        size = write_synthetic(folder / "source", v4_flash(depth))[1]
        run = run_kiln(folder / "home", *arguments(folder))
        stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in stage_seconds(run).items())
        print(f"V4: {size / 1e9:.1f} GB; {stages}")
        rates.append(stage_seconds(run)["prepare"] / size * 1e9)
        report("  the stage prepare", rates[-1], "s/GB")
        met &= report("  peak memory of all processes", run.peak_gb, "GB", at_most=3)
        for name in ("source", "bundle"):
            shutil.rmtree(folder / name)
    return report("time for each GB, large over small", rates[1] / rates[0], "x", at_most=1.25) and met


def resume(folder: Path) -> bool:
    size = write_synthetic(folder / "source", v4_flash(SMALL_LAYERS))[1]
    whole, expected = run_kiln(folder / "home", *arguments(folder)), read_manifest(folder / "bundle").files
    shutil.rmtree(folder / "bundle")
    written = kill_after(size * 2 // 3, [*KILN, "run", *arguments(folder)], folder)
    resumed = run_kiln(folder / "home", *arguments(folder))
    if read_manifest(folder / "bundle").files != expected:
        sys.exit("The resumed bundle differs from the one that was written in one go.")
    print(f"V4: {size / 1e9:.1f} GB, killed after {written / 1e9:.1f} GB; the files are the same")
    report("  the stage prepare, in one go", full := stage_seconds(whole)["prepare"], "s")
    return report("  the same, resumed", stage_seconds(resumed)["prepare"], "s", at_most=round(0.9 * full))


def arguments(folder: Path) -> list[str]:
    return ["--model", str(folder / "source"), "--until", "prepare", "--output", str(folder / "bundle"), *LAYOUT]


def kill_after(size: int, command: list[str], folder: Path) -> int:
    """Returns how many bytes of rank files there were."""
    env, quiet = os.environ | {"KILN_HOME": str(folder / "home")}, subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet) as process:
        while (written := sum(path.stat().st_size for path in folder.glob("*/prepared/*.safetensors"))) < size:
            if process.poll() is not None:
                sys.exit("The run ended before it could be killed.")
            time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    return written


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--layers", type=int, default=5)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    parts = {"plan": plan, "prepare": partial(prepare, layers=args.layers), "resume": resume}
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    met = True
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
            met &= parts[name](Path(scratch))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
