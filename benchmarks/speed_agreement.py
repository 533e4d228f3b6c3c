"""`kiln bench` beside `vllm bench serve`, in turns against one server on the CPU backend.

    .venv/bin/python benchmarks/speed_agreement.py [--model ID] [--rounds 3]

The exit status is 1 if a figure of ours is more than 15% from theirs.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from models import fetch_model
from processes import report

from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.loads import Load
from kiln.core.evaluation.speed import Stopwatch
from kiln.core.recipe import DEMO
from kiln.serving.describe import describe_model
from kiln.serving.environment import set_library_defaults
from kiln.serving.launch import build_launch
from kiln.serving.process.ports import claim_port
from kiln.serving.process.server import Launch, Server

LOAD = Load("mixed", concurrency=4, prompt_tokens=128, output_tokens=64, requests=12)
LATENCIES = [f"{kind}_{name}_ms" for name in ("ttft", "tpot", "itl") for kind in ("mean", "median", "p99")]


def ours(launch: Launch) -> dict[str, float]:
    with closing(Completions(launch.url, "model")) as client:
        watch = Stopwatch(client, [LOAD], range(100, 40_000))
        watch.time(LOAD)
    (timed,) = watch.results()
    figures = {name: getattr(getattr(timed, name.partition("_")[2]), name.partition("_")[0]) for name in LATENCIES}
    return figures | {"output_throughput": timed.output_tokens_per_s}


def theirs(launch: Launch, folder: Path, seed: int, scratch: Path) -> dict[str, float]:
    command = [*launch.command[: launch.command.index("serve")], "bench", "serve", "--base-url", launch.url]
    command += ["--model", "model", "--tokenizer", folder, "--dataset-name", "random", "--seed", seed, "--ignore-eos"]
    command += ["--random-input-len", LOAD.prompt_tokens, "--random-output-len", LOAD.output_tokens]
    command += ["--num-prompts", LOAD.requests, "--max-concurrency", LOAD.concurrency, "--temperature", 0]
    command += ["--save-result", "--result-filename", scratch / "result.json"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(done.stderr[-3000:])
    return json.loads((scratch / "result.json").read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEMO.model)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    set_library_defaults()
    folder = fetch_model(options.model)
    launch = build_launch(describe_model(folder, "model", None, [], check_files=False), "cpu", claim_port())
    with tempfile.TemporaryDirectory() as scratch, Server("vLLM", launch, Path(scratch) / "log") as server:
        server.wait_until_ready(stall_s=600)
        rounds = [(ours(launch), theirs(launch, folder, seed, Path(scratch))) for seed in range(options.rounds)]
    met = True
    for name in ("output_throughput", *LATENCIES):
        mine, vllms = (statistics.median(pair[side][name] for pair in rounds) for side in (0, 1))
        met &= report(f"{name}: {mine:.1f} against {vllms:.1f}", 100 * abs(mine / vllms - 1), "%", at_most=15)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
