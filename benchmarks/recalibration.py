"""Real traffic against a real champion: like traffic must change nothing, cheaply, and shifted traffic must release.

    .venv/bin/python benchmarks/recalibration.py --data CALIBRATION --like TEXT --shifted TEXT

The demo recipe, on the CPU backend, in a new KILN_HOME. Times are of whole commands. Each traffic file is measured for
the first time. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from processes import KILN, Measured, report, run_measured

from kiln.core.recipe import DEMO, changed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("--data", "--like", "--shifted"):
        parser.add_argument(name, required=True, type=Path)
    parser.add_argument("--home", help="a KILN_HOME to keep; default: a new one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        logs, file = scratch / "logs", scratch / "recipe.json"
        keys = {"name": "recalibrated", "data.source": str(options.data.resolve()), "schedule.traffic": str(logs)}
        keys |= {"benchmark.source": "builtin:evaluation", "quantization.kv_cache": "fp8"}
        file.write_text(json.dumps(changed(DEMO, keys).model_dump(mode="json")))

        def recalibrate(traffic: Path | None) -> Measured:
            shutil.rmtree(logs, ignore_errors=True)
            logs.mkdir()
            if traffic:
                shutil.copyfile(traffic, logs / traffic.name)
            command = [*KILN, "recalibrate", str(file), "--json"]
            run = run_measured(command, {"KILN_HOME": options.home or str(scratch / "home")})
            found = run.result
            verdict = (found["outcome"] or {}).get("verdict")
            print(
                f"{traffic or 'no traffic'}: {found['action']}, {verdict}, {run.seconds:.0f} s",
                *found["reasons"],
                sep="\n  ",
                flush=True,
            )
            return run

        first, like, shifted = map(recalibrate, (None, options.like, options.shifted))
    met = [run.result["action"] for run in (first, like, shifted)] == ["release", "no change", "release"]
    cheaper = min(first.seconds, shifted.seconds)
    met &= report('"No change" over the cheaper release', like.seconds / cheaper, "", at_most=0.25)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
