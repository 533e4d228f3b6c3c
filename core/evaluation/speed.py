"""Latency and throughput of streamed completions, defined as in `vllm bench serve`."""

import random
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from kiln.core.errors import KilnError
from kiln.core.evaluation.client import Completions
from kiln.core.progress import Progress, no_progress
from kiln.core.recipe import Benchmark


@dataclass(frozen=True)
class Speed:
    ttft_ms: float  # median time to the first token
    tpot_ms: float  # median, over requests, of the time per output token after the first
    output_tokens_per_s: float  # of all requests together


def measure_speed(
    server: Completions, samples: Sequence[list[int]], workload: Benchmark, progress: Progress = no_progress
) -> Speed:
    """Prompts are drawn at random from the samples' tokens, so none shares a cached prefix with another."""
    generator, tokens = random.Random(0), [token for sample in samples for token in sample]
    warm_up, *prompts = (generator.choices(tokens, k=workload.prompt_tokens) for _ in range(workload.requests + 1))
    _time_request(server, warm_up, 2)

    timings: list[tuple[float, float]] = []
    pool = ThreadPoolExecutor(workload.concurrency)
    try:
        start = time.perf_counter()
        for request in [pool.submit(_time_request, server, prompt, workload.output_tokens) for prompt in prompts]:
            progress(len(timings), len(prompts), "requests timed")
            timings.append(request.result())
        seconds = time.perf_counter() - start
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # requests in flight end when the server is stopped
    ttft, tpot = (1000 * statistics.median(column) for column in zip(*timings, strict=True))
    return Speed(ttft, tpot, len(prompts) * workload.output_tokens / seconds)


def _time_request(server: Completions, prompt: list[int], output_tokens: int) -> tuple[float, float]:
    """Seconds to the first token, and per token after it."""
    start = time.perf_counter()
    arrivals, generated = [], 0
    for chunk in server.stream(prompt, max_tokens=output_tokens, ignore_eos=True):
        if chunk.get("choices"):
            arrivals.append(time.perf_counter())
        if chunk.get("usage"):
            generated = chunk["usage"]["completion_tokens"]
    if generated != output_tokens or not arrivals:
        raise KilnError(f"The server generated {generated} of the {output_tokens} tokens asked for.")
    return arrivals[0] - start, (arrivals[-1] - arrivals[0]) / (generated - 1)
