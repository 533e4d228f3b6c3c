"""Calibrating and preparing with the preset `intel`: speed beside llm-compressor, and how memory scales.

    .venv/bin/python benchmarks/calibration.py --data TEXT.jsonl --peer PYTHON [dense] [moe] [large] [many]

TEXT.jsonl needs 320 rows of at least 512 tokens. PYTHON is that of an environment with llmcompressor==0.15.0; only
`dense` and `moe` need it. Both tools get the same tokens. Kiln's time is the sum of all its stages; the peer's is
`oneshot` and saving, without loading the model. Whole-process times, with imports and server start, are shown too.
The exit status is 1 if a goal is missed.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from models import fetch_model
from processes import Measured, report, run_kiln, run_measured, stage_seconds

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512


@dataclass(frozen=True)
class Case:
    model: str
    samples: int
    least_speedup: float | None = None
    most_gb: float | None = None


CASES = {
    "dense": Case(SMALL, 32, least_speedup=3),
    "moe": Case("ibm-granite/granite-3.1-1b-a400m-instruct", 32, least_speedup=6, most_gb=2),
    "large": Case("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8, most_gb=2.5),
    "many": Case(SMALL, 320),
}


def run_peer(python: str, model: Path, samples: Path, scratch: Path) -> Measured:
    script, result = Path(__file__).with_name("calibration_peer.py"), scratch / "peer.json"
    # The peer logs to standard output, so its result comes by way of a file.
    shell = '"$@" >&2 && cat "${!#}"'
    command = [python, script, model, samples, scratch / "peer", result]
    return run_measured(["bash", "-c", shell, "-", *map(str, command)], {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"})


def run_case(case: Case, data: Path, peer: str, scratch: Path) -> bool:
    model = fetch_model(case.model)
    flags = ("--preset", "intel", "--until", "prepare", "--samples", case.samples, "--max-tokens", TOKENS)
    ours = run_kiln(scratch / "home", "--model", model, "--data", data, *flags)
    (samples,) = (scratch / "home" / "cache" / "dataset").glob("*/samples.json")
    lengths = [len(sample) for sample in json.loads(samples.read_bytes())["tokens"]]
    if lengths != [TOKENS] * case.samples:
        raise SystemExit(f"{data} must give {case.samples} samples of {TOKENS} tokens.")

    stages = stage_seconds(ours)
    print(f"\n{case.model}, {case.samples} samples; stage seconds: {stages}")
    report("Kiln, all stages", sum(stages.values()), "s")
    report("Kiln, whole process", ours.seconds, "s")
    met = report("Kiln, peak memory of all processes", ours.peak_gb, "GB", at_most=case.most_gb)
    if case.least_speedup:
        theirs = run_peer(peer, model, samples, scratch)
        name = f"llm-compressor {theirs.result['version']}"
        report(f"{name}, oneshot and save", theirs.result["seconds"], "s")
        report(f"{name}, whole process", theirs.seconds, "s")
        report(f"{name}, peak memory", theirs.peak_gb, "GB")
        met &= report("speed-up", theirs.result["seconds"] / sum(stages.values()), "x", at_least=case.least_speedup)
        report("speed-up, whole processes", theirs.seconds / ours.seconds, "x")
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; default: all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer", metavar="PYTHON")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"unknown case {unknown.pop()}")
    cases = [CASES[name] for name in args.cases or CASES]
    if not args.peer and any(case.least_speedup for case in cases):
        parser.error("dense and moe need --peer")
    met = True
    for case in cases:
        with tempfile.TemporaryDirectory() as scratch:
            met &= run_case(case, args.data.resolve(), args.peer, Path(scratch))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
