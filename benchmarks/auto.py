"""A whole release with the preset `auto` beside one with `tuned`, each in a new KILN_HOME and with the default limits.

    .venv/bin/python benchmarks/auto.py [FLAGS OF kiln run]

The exit status is 1 if `auto` does not pass, is too large or takes too long.
"""

import sys
import tempfile
from pathlib import Path

from processes import report, run_kiln

MOST_SIZE, MOST_TIME = 0.8, 3


def main() -> int:
    runs = {}
    for preset in ("tuned", "auto"):
        with tempfile.TemporaryDirectory() as home:
            runs[preset] = run = run_kiln(Path(home), "--preset", preset, *sys.argv[1:], statuses=(0, 3))
        outcome = run.result
        print(f"{preset}: {outcome['verdict']} on {outcome['backend']} in {run.seconds:.0f} s")
        print("".join(f"  {reason}\n" for reason in outcome["reasons"]), end="")
    for trial in outcome["trials"]:
        print("{label}: size {size_ratio:.2f}, KL {kl:.4f}, {verdict}, {seconds:.0f} s".format(**trial))
    size = next(trial["size_ratio"] for trial in outcome["trials"] if trial["chosen"])
    met = report("size over BF16's", size, "", at_most=MOST_SIZE)
    met &= report("time over tuned's", runs["auto"].seconds / runs["tuned"].seconds, "", at_most=MOST_TIME)
    return 0 if met and outcome["verdict"] == "pass" else 1


if __name__ == "__main__":
    sys.exit(main())
