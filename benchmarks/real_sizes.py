"""The default recipe on two layers of a real model's widths, with random weights and rows that fill the limit.

    .venv/bin/python benchmarks/real_sizes.py 1b --data TEXT --earlier PYTHON
    .venv/bin/python benchmarks/real_sizes.py 8b --data TEXT [--gate-share 0.25]

`1b` times the stages up to `prepare` beside the earlier Kiln that PYTHON has. `8b` runs the whole release on the
backend simulated, and scales its time to 32 layers. Both set the plan's forecast beside what happened. TEXT is any
prose, from which the rows are joined. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

import torch
from processes import KILN, Measured, report, run_kiln, run_measured, stage_seconds
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.recipe import DEMO, Benchmark
from kiln.kernels.cores import thread_budget

LAYERS, REAL_LAYERS, ROWS, ROW_TOKENS = 2, 32, 768, 1024
WIDTHS = {  # of Llama 3.2 1B and Llama 3.1 8B
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336},
}
LEAST_SPEEDUP, MOST_CORE_HOURS, MOST_GB, FORECAST_FACTOR = 8, 12, 8, 1.5
LEAST_FORECAST_S = 20  # a shorter stage is mostly Python
ONCE = ("plan", "dataset")  # these do not grow with the layers. Nor does the head, so the sum is an upper bound


def make_inputs(size: str, data: str, scratch: Path) -> tuple[Path, Path]:
    shapes = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, **WIDTHS[size]}
    torch.manual_seed(0)
    config = LlamaConfig(num_hidden_layers=LAYERS, max_position_embeddings=131_072, **shapes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model := scratch / "model")
    (tokenizer := AutoTokenizer.from_pretrained(DEMO.model, revision=DEMO.revision)).save_pretrained(model)
    texts, choose = (
        draw_samples(resolve_source(data), tokenizer, count=512, max_tokens=512).tokens,
        random.Random(0).choice,
    )
    with (rows := scratch / "rows.jsonl").open("w") as file:
        for _ in range(ROWS):
            tokens: list[int] = []
            while len(tokens) < ROW_TOKENS + 64:
                tokens += (text := choose(texts))[choose(range(len(text))) :]
            print(json.dumps({"text": tokenizer.decode(tokens[: ROW_TOKENS + 64])}), file=file)
    return model, rows


def check_forecast(run: Measured) -> bool:
    forecast, met = run.result["forecast"], True
    print("forecast:", {stage: round(cost["seconds"]) for stage, cost in forecast.items()})
    for stage, seconds in stage_seconds(run).items():
        if stage in forecast and max(seconds, forecast[stage]["seconds"]) >= LEAST_FORECAST_S:
            name, ratio = f"{stage}: forecast over its {seconds:.0f} s", forecast[stage]["seconds"] / seconds
            met &= report(name, ratio, "", at_least=1 / FORECAST_FACTOR, at_most=FORECAST_FACTOR)
    memory = max(cost["memory_bytes"] for cost in forecast.values()) / 1e9
    return report("memory: forecast", memory, "GB", at_least=run.peak_gb) and met


def beside_earlier(model: Path, rows: Path, earlier: str, scratch: Path) -> bool:
    flags = ["--model", str(model), "--data", str(rows), "--until", "prepare"]
    now = run_kiln(scratch / "now", *flags)
    print(f"now: {stage_seconds(now)}, {now.seconds:.0f} s in all, {now.peak_gb:.2f} GB")
    met = check_forecast(now)
    then = run_measured([earlier, *KILN[1:], "run", "--json", *flags], {"KILN_HOME": str(scratch / "earlier")})
    print(f"earlier: {stage_seconds(then)}, {then.seconds:.0f} s in all, {then.peak_gb:.2f} GB")
    report("speed-up, whole processes", then.seconds / now.seconds, "x")
    ratio = sum(stage_seconds(then).values()) / sum(stage_seconds(now).values())
    return report("speed-up, all stages", ratio, "x", at_least=LEAST_SPEEDUP) and met


def whole_release(model: Path, rows: Path, share: float, scratch: Path) -> bool:
    usual, home = Benchmark(), scratch / "home"
    samples, long_samples = round(share * usual.samples), round(share * usual.long_samples)
    sizes = {"samples": samples, "max_samples": samples, "long_samples": long_samples}
    (recipe := scratch / "recipe.yaml").write_text(json.dumps({"model": str(model), "benchmark": sizes}))
    run = run_kiln(home, recipe, "--data", rows, "--backend", "simulated", statuses=(0, 3))
    stages = stage_seconds(run)
    print(f"{stages}; the verdict on random weights is {run.result['verdict']}")
    scaled = {stage: seconds * (1 if stage in ONCE else REAL_LAYERS / LAYERS) for stage, seconds in stages.items()}
    scaled["benchmark"] /= share
    for stage, seconds in scaled.items():
        report(stage, seconds * thread_budget() / 3600, "core-h")
    met = report("in all", sum(scaled.values()) * thread_budget() / 3600, "core-h", at_most=MOST_CORE_HOURS)
    return report("peak memory of all processes", run.peak_gb, "GB", at_most=MOST_GB) & check_forecast(run) & met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=list(WIDTHS))
    parser.add_argument("--data", required=True)
    parser.add_argument("--earlier", metavar="PYTHON")
    parser.add_argument(
        "--gate-share", type=float, choices=(0.25, 0.5, 1), default=1, help="of the gate's text; its time is scaled up"
    )
    options = parser.parse_args()
    if options.size == "1b" and not options.earlier:
        parser.error("1b needs --earlier")
    with tempfile.TemporaryDirectory() as folder:
        model, rows = make_inputs(options.size, options.data, scratch := Path(folder))
        if options.size == "1b":
            return 0 if beside_earlier(model, rows, options.earlier, scratch) else 1
        return 0 if whole_release(model, rows, options.gate_share, scratch) else 1


if __name__ == "__main__":
    sys.exit(main())
