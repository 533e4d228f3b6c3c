"""Plan DeepSeek V4.1 at its published size, and prepare a V4 at its published widths: time, memory, and a resume.

    .venv/bin/python benchmarks/deepseek_prepare.py [plan] [prepare] [--layers 6] [--folder DIR]

Weights are random. `prepare` needs twice the checkpoint's size on disk: 3.6 GB for each layer, and 2.1 GB. It runs a
third of the layers, then all of them, then the third again with a kill halfway. The exit status is 1 if a goal is
missed.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from deepseek_synthetic import v4_flash, v41_flash, write_synthetic
from processes import KILN, Measured, report, run_kiln, stage_seconds

from kiln.core.checkpoint.deepseek.checkpoint import V4Checkpoint
from kiln.core.checkpoint.deepseek.plan import plan_stages
from kiln.core.checkpoint.manifest import read_manifest

LAYOUT = ("--tp", "2", "--pp", "2", "--target", "gaudi2")


def plan(folder: Path) -> bool:
    tensors, size = write_synthetic(source := folder / "hollow", v41_flash(), hollow=True)
    print(f"V4.1: {tensors:,} tensors, {size / 1e9:.0f} GB")
    start = time.perf_counter()
    plan_stages(V4Checkpoint(source).catalog, 2, 2)
    met = report("every header checked, every rank's tensors settled", time.perf_counter() - start, "s", at_most=10)
    for name in ("with its headers", "from the index alone"):
        run = run_kiln(folder / "home", "--model", source, "--until", "plan", *LAYOUT)
        met &= report(f"the stage plan, {name}", stage_seconds(run)["plan"], "s", at_most=10)
        report("  the whole command, with Prefect's start", run.seconds, "s")
        for path in source.glob("*.safetensors"):
            path.unlink()
    return met


def prepare(folder: Path, layers: int) -> bool:
    def arguments(source: Path) -> list[str]:
        return ["--model", str(source), "--until", "prepare", "--output", str(bundle), *LAYOUT]

    def prepared(source: Path, size: int) -> tuple[Measured, float]:
        run = run_kiln(home, *arguments(source))
        stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in stage_seconds(run).items())
        print(f"V4: {size / 1e9:.1f} GB; {stages}")
        report("  the stage prepare", rate := stage_seconds(run)["prepare"] / size * 1e9, "s/GB")
        return run, rate

    home, bundle, source = folder / "home", folder / "bundle", folder / "source"
    large, large_rate = prepared(source, write_synthetic(source, v4_flash(layers))[1])
    met = report("  peak memory of all processes", large.peak_gb, "GB", at_most=3)
    shutil.rmtree(source)
    shutil.rmtree(bundle)

    size = write_synthetic(source, v4_flash(max(2, layers // 3)))[1]
    small, small_rate = prepared(source, size)
    report("  peak memory of all processes", small.peak_gb, "GB")
    met &= report("time for each GB, large over small", large_rate / small_rate, "x", at_most=1.25)

    expected = read_manifest(bundle).files
    shutil.rmtree(bundle)
    written = kill_after(size // 2, [*KILN, "run", *arguments(source)], folder)
    resumed, _ = prepared(source, size)
    share = stage_seconds(resumed)["prepare"] / stage_seconds(small)["prepare"]
    met &= report(f"after a kill at {written / size:.0%}, share of the full time", share, "x", at_most=0.9)
    if read_manifest(bundle).files != expected:
        sys.exit("The resumed bundle differs from the one that was written in one go.")
    return met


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
    parser.add_argument("parts", nargs="*", default=["plan", "prepare"])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--folder", type=Path)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as scratch:
        met = [plan(Path(scratch))] if "plan" in args.parts else []
        met += [prepare(Path(scratch), args.layers)] if "prepare" in args.parts else []
    return 0 if met and all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
