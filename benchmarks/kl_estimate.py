"""How near the gate's estimate of KL, and the backend simulated, are to the exact KL on the backend cpu.

    .venv/bin/python benchmarks/kl_estimate.py BUNDLE [--model ID]

The original writes the replies, and both models score the gate's own suite, on the backend cpu. They run through vLLM's
Python API, which can give every logprob. The exit status is 1 if an estimate is off by more than a fifth, or the
simulation by more than a tenth.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from models import fetch_model
from support_chats import write_chats
from transformers import AutoTokenizer

from kiln.core.bundle.manifest import read_manifest
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.evaluation.questions import Questions
from kiln.core.evaluation.suite import Suite
from kiln.core.host.precision import multiplies_in_bf16
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.numerics.divergence import estimate_kl, least_kl
from kiln.core.recipe import DEMO, Benchmark
from kiln.core.simulation.simulator import Simulated, Simulator
from kiln.core.simulation.states import Subject, Text
from kiln.serving.cpu import settings
from kiln.serving.environment import TELEMETRY_OFF

CONFIG = Benchmark(samples=16, max_samples=16, max_tokens=192, reply_tokens=192, long_samples=0)
LIMIT, SYSTEM_TOKENS, MOST_ERROR, MOST_SIMULATED_ERROR = 1024, 800, 0.2, 0.1


def score(folder: Path, target: str, asked: dict[str, Questions | Suite], saved: Path) -> dict[str, Suite]:
    """Save the logprobs of each set, [positions, vocabulary]. For a process of its own."""
    changes = TELEMETRY_OFF | settings.server_environment(target) | {"VLLM_LOGGING_LEVEL": "ERROR"}
    for name, value in (changes | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}).items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    from vllm import LLM, SamplingParams

    sizes = {"block_size": settings.BLOCK_SIZE, "kv_cache_memory_bytes": 1 << 29, "max_num_batched_tokens": 2 * LIMIT}
    engine, logits = LLM(str(folder), dtype="bfloat16", max_model_len=LIMIT, **sizes), []

    def generate(prompts: list[list[int]], options: Any) -> Any:
        return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], options, use_tqdm=False)

    def write(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        options = [SamplingParams(max_tokens=max_tokens, seed=seed) for seed in range(len(prompts))]
        return [list(one.outputs[0].token_ids) for one in generate(prompts, options)]

    suites = {name: one if isinstance(one, Suite) else one.suite(0, write) for name, one in asked.items()}
    engine.apply_model(
        lambda model: model.logits_processor.register_forward_hook(lambda *io: logits.append(io[2].clone()))
    )
    for name, suite in suites.items():
        rows = []
        for text, start in zip(suite.samples, suite.starts, strict=True):
            logits.clear()
            generate([text], SamplingParams(max_tokens=1, prompt_logprobs=1, detokenize=False))
            (whole,) = (some for some in logits if len(some) == len(text))
            rows.append(whole[start - 1 : -1].float().log_softmax(-1))
        torch.save(torch.cat(rows), saved / f"{name}.pt")
    return suites


def listed(logprobs: torch.Tensor) -> list[dict[str, float]]:
    values, tokens = logprobs.topk(CONFIG.top_logprobs)
    return [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def simulated_kl(bundle: Path, original: Path, suite: Suite, work: Path) -> float:
    architecture = Checkpoint(original).architecture
    how = Subject(original, is_bundle=False, bf16=multiplies_in_bf16("auto", architecture.hidden))
    simulator = Simulator(work / "cache", architecture, Simulated("original", original, "original"), how)
    texts = [Text(tuple(tokens), start) for tokens, start in zip(suite.samples, suite.starts, strict=True)]
    return fmean(simulator.scores(Simulated("bundle", bundle, "bundle"), texts)[1].kl)


def measure(bundle: Path, original: Path, work: Path) -> bool:
    tokenizer, is_near = AutoTokenizer.from_pretrained(original), True
    sources = {"Chats": str(write_chats(work / "chats.jsonl", tokenizer, SYSTEM_TOKENS)), "Text": "builtin:evaluation"}
    options = {"count": CONFIG.samples, "max_tokens": CONFIG.max_tokens, "held_out_budget": CONFIG.budget}
    asked: Any = {
        name: Questions(draw_samples(resolve_source(source), tokenizer, **options), CONFIG, LIMIT)
        for name, source in sources.items()
    }
    for role, folder in (("original", original), ("bundle", bundle)):
        (work / role).mkdir()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            asked = child.submit(score, folder, read_manifest(bundle).target, asked, work / role).result()
    print("| Held-out set | Tokens | Exact | Estimate | Lower bound | Simulated |\n|---|---|---|---|---|---|")
    for name in sources:
        p, q = (torch.load(work / role / f"{name}.pt") for role in ("original", "bundle"))
        exact, pairs = float((p.exp() * (p - q)).sum(-1).mean()), list(zip(listed(p), listed(q), strict=True))
        found = [sum(kl(*pair, CONFIG.top_logprobs) for pair in pairs) / len(p) for kl in (estimate_kl, least_kl)]
        found.append(simulated_kl(bundle, original, asked[name], work))
        is_near &= abs(found[0] / exact - 1) <= MOST_ERROR and abs(found[2] / exact - 1) <= MOST_SIMULATED_ERROR
        print(f"| {name} | {len(p):,} | {exact:.4f} |", *(f"{kl:.4f} ({kl / exact:.2f}) |" for kl in found))
    return is_near


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--model", default=DEMO.model, help="its original")
    options = parser.parse_args()
    original = fetch_model(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        return 0 if measure(options.bundle, original, Path(scratch)) else 1


if __name__ == "__main__":
    sys.exit(main())
