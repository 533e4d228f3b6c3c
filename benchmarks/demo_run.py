"""Time and memory of the default run in a new KILN_HOME, and the time of a rerun up to `prepare`.

    .venv/bin/python benchmarks/demo_run.py

The model is downloaded first, outside the timing. The exit status is 1 if a goal is missed.
"""

import sys
import tempfile
from pathlib import Path

from processes import report, run_kiln, stage_seconds

from kiln.core.checkpoint.source import locate_model
from kiln.core.recipe import DEMO


def main() -> int:
    locate_model(DEMO.model, DEMO.revision).fetch()
    with tempfile.TemporaryDirectory() as home:
        first = run_kiln(Path(home))
        again = run_kiln(Path(home), "--until", "prepare")
    print(f"verdict: {first.result['verdict']}; stage seconds: {stage_seconds(first)}")
    print(first.result["figures"])
    met = [
        report("default run", first.seconds, "s", at_most=300),
        report("default run, peak memory of all processes", first.peak_gb, "GB", at_most=6),
        report("rerun up to prepare", again.seconds, "s", at_most=30),
    ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
