"""Whether the backend cpu loses as much to FP8 as Intel's plugin does on the backend emulated.

    KILN_VLLM_PYTHON=PYTHON .venv/bin/python benchmarks/emulated_agreement.py [--samples 16] [--work DIR]

The demo's model with the preset `intel`, for each generation and each type of cache. The plugin scores the openings of
the packaged held-out texts and continues them by seeded sampling. The backend cpu scores the same openings, and is led
through the same continuations one decode step at a time. The figure is KL(float32 || engine) over the engine's
likeliest tokens and the rest as one. The exit status is 1 if the two differ by more than a tenth.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kiln.api import quantize, serve
from kiln.core.checkpoint.source import locate_model
from kiln.core.choices import KvCache, Target
from kiln.core.data.sampling import draw_samples
from kiln.core.data.sources import resolve_source
from kiln.core.recipe import DEMO
from kiln.serving.cpu import settings
from kiln.serving.environment import TELEMETRY_OFF

PROMPT_TOKENS, NEW_TOKENS, LIKELIEST, CONCURRENCY = 192, 96, 64, 16
MOST_DIFFERENCE = 0.1
Rows = list[dict[int, float]]  # for each position, the logprobs of the likeliest tokens


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    prefill: Rows  # from the prompt's second token
    decode: Rows  # from the second new token, since the first comes from the prefill


def ask_emulated(bundle: Path, cache: KvCache, prompts: list[list[int]]) -> list[Answer]:
    body = {"model": str(bundle), "temperature": 1, "seed": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True}
    body |= {"logprobs": LIKELIEST, "prompt_logprobs": LIKELIEST}
    body |= {"return_tokens_as_token_ids": True, "return_token_ids": True}
    flags = ["--max-logprobs", str(LIKELIEST), "--max-num-seqs", str(CONCURRENCY)]

    def ask(url: str, prompt: list[int]) -> Answer:
        reply = httpx.post(f"{url}/v1/completions", json=body | {"prompt": prompt}, timeout=3600)
        (one,) = reply.raise_for_status().json()["choices"]
        prefill = [{int(token): entry["logprob"] for token, entry in row.items()} for row in one["prompt_logprobs"][1:]]
        steps = one["logprobs"]["top_logprobs"][1:]
        decode = [{int(token.removeprefix("token_id:")): value for token, value in row.items()} for row in steps]
        return Answer(prompt, one["token_ids"], prefill, decode)

    with (
        serve(bundle, backend="emulated", kv_cache=cache, max_model_len=512, extra_flags=flags) as url,
        ThreadPoolExecutor(CONCURRENCY) as pool,
    ):
        return list(pool.map(ask, [url] * len(prompts), prompts))


def ask_cpu(bundle: Path, target: Target, cache: KvCache, led_by: list[Answer]) -> list[Answer]:
    """For a process of its own. vLLM follows given tokens only through its Python API."""
    changes = TELEMETRY_OFF | settings.server_environment(target) | {"VLLM_LOGGING_LEVEL": "ERROR"}
    for name, value in (changes | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}).items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(bundle),
        dtype="bfloat16",
        kv_cache_dtype="fp8" if cache == "fp8" else "bfloat16",
        block_size=settings.BLOCK_SIZE,
        kv_cache_memory_bytes=1 << 29,
        max_model_len=512,
        max_num_seqs=CONCURRENCY,
        max_num_batched_tokens=CONCURRENCY * 512,  # so that no prompt is cut into chunks
        max_logprobs=LIKELIEST,
        enable_prefix_caching=False,
        enable_trace_replay=True,
    )
    prompts = [{"prompt_token_ids": answer.prompt} for answer in led_by]
    scoring = SamplingParams(max_tokens=1, prompt_logprobs=LIKELIEST, detokenize=False)
    stepping = {"max_tokens": NEW_TOKENS, "logprobs": LIKELIEST, "ignore_eos": True, "detokenize": False}
    following = [SamplingParams(trace_decode_token_ids=answer.tokens, **stepping) for answer in led_by]

    def rows(positions: Any) -> Rows:
        return [{token: entry.logprob for token, entry in position.items()} for position in list(positions)[1:]]

    scored, followed = (engine.generate(prompts, options, use_tqdm=False) for options in (scoring, following))
    return [
        Answer(given.prompt, given.tokens, rows(score.prompt_logprobs), rows(steps.outputs[0].logprobs))
        for given, score, steps in zip(led_by, scored, followed, strict=True)
    ]


def mean_kl(true: torch.Tensor, served: Rows) -> float:
    total = 0.0
    for row, likeliest in zip(true, served, strict=True):
        p, q = row[list(likeliest)].double().exp(), torch.tensor(list(likeliest.values())).double().exp()
        p, q = (torch.cat([x, (1 - x.sum()).clamp_min(1e-6)[None]]) for x in (p, q))
        total += float((p * (p / q).log()).sum())
    return total / len(served)


@torch.no_grad()
def divergences(model: Any, *answers: Answer) -> list[list[float]]:
    """[prefill and decode, engines], for one text."""
    text, cut = answers[0].prompt + answers[0].tokens[:-1], len(answers[0].prompt)
    true = model(torch.tensor([text])).logits[0].log_softmax(-1)
    return [[mean_kl(true[: cut - 1], a.prefill) for a in answers], [mean_kl(true[cut:], a.decode) for a in answers]]


def measure(samples: int, work: Path) -> bool:
    folder = locate_model(DEMO.model, DEMO.revision).fetch()
    model, agree = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), True
    source, tokenizer = resolve_source("builtin:evaluation"), AutoTokenizer.from_pretrained(folder)
    prompts = draw_samples(source, tokenizer, count=samples, max_tokens=PROMPT_TOKENS, seed=0).tokens
    print("| Target | Cache | Part | `emulated` | `cpu` | Ratio |\n|---|---|---|---|---|---|")
    for target in ("gaudi2", "gaudi3"):
        if not (bundle := work / target).exists():
            quantize(DEMO.model, output=bundle, recipe=DEMO, target=target, preset="intel", kv_cache="fp8")
        for cache in ("bf16", "fp8"):
            emulated = ask_emulated(bundle, cache, prompts)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
                cpu = child.submit(ask_cpu, bundle, target, cache, emulated).result()
            kls = np.array([divergences(model, *pair) for pair in zip(emulated, cpu, strict=True)])
            for part, (plugin, own) in zip(("Prefill", "Decode"), kls.transpose(1, 2, 0), strict=True):
                ratio = own.mean() / plugin.mean()
                error = (own - ratio * plugin).std(ddof=1) / len(own) ** 0.5 / plugin.mean()
                agree &= abs(ratio - 1) <= MOST_DIFFERENCE
                figures = f"{plugin.mean():.4f} | {own.mean():.4f} | {ratio:.2f} ± {error:.2f}"
                print(f"| {target} | {cache} | {part} | {figures} |", flush=True)
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--work", type=Path, help="a folder that keeps the bundles; default: a new one")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.work or Path(scratch)).absolute()
        os.environ["KILN_HOME"] = str(work / "home")
        return 0 if measure(options.samples, work) else 1


if __name__ == "__main__":
    sys.exit(main())
