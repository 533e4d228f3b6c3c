"""Latency and throughput of streamed completions, defined as in `vllm bench serve`."""

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np

from kiln.core.errors import KilnError
from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.loads import Load
from kiln.core.progress import Progress, no_progress

ANY_VOCABULARY = range(32, 256)


@dataclass(frozen=True)
class Speed:
    ttft_ms: float  # median time to the first token
    tpot_ms: float  # median, over requests, of the time per output token after the first
    output_tokens_per_s: float  # of all requests together


@dataclass(frozen=True)
class Request:
    arrivals: list[float]  # seconds from sending to each chunk; a chunk may hold several tokens
    output_tokens: int


@dataclass(frozen=True)
class Repeat:
    seconds: float
    requests: list[Request]


@dataclass(frozen=True)
class Latency:
    mean: float
    median: float
    p99: float


@dataclass(frozen=True)
class Timed:
    """The timings of one load, over the requests of all its repeats."""

    load: Load
    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    requests_per_s: float
    output_tokens_per_s: float
    total_tokens_per_s: float
    by_repeat: list[float]  # output tokens a second

    @property
    def speed(self) -> Speed:
        return Speed(self.ttft_ms.median, self.tpot_ms.median, self.output_tokens_per_s)


@dataclass
class Stopwatch:
    """Times one server. Every prompt is new and random, so no repeat and no later run meets the prefix cache."""

    server: Completions
    loads: list[Load]
    vocabulary: Sequence[int]
    warm_up_s: float = 0.0
    repeats: dict[Load, list[Repeat]] = field(default_factory=dict)

    def time(self, load: Load) -> None:
        if load not in self.repeats:
            # The same shapes, once and untimed: a Gaudi compiles those that its buckets miss.
            self.warm_up_s += self._run(replace(load, requests=min(load.concurrency, load.requests))).seconds
        self.repeats.setdefault(load, []).append(self._run(load))

    def results(self) -> list[Timed]:
        return [summarise(load, self.repeats[load]) for load in self.loads]

    def _run(self, load: Load) -> Repeat:
        options = self.server.optional(ignore_eos=True)
        prompts = [random.Random().choices(self.vocabulary, k=load.prompt_tokens) for _ in range(load.requests)]
        pool = ThreadPoolExecutor(load.concurrency)
        try:
            start = time.perf_counter()
            sent = [pool.submit(_time_request, self.server, prompt, load.output_tokens, options) for prompt in prompts]
            requests = [request.result() for request in sent]
            return Repeat(time.perf_counter() - start, requests)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # requests in flight end when the server is stopped


def vocabulary_of(samples: Sequence[list[int]]) -> list[int]:
    """The tokens to draw prompts from. Real frequencies load experts as traffic does; the rest keep prompts apart."""
    return [*(token for sample in samples for token in sample), *ANY_VOCABULARY]


def run_repeats(
    watches: Sequence[Stopwatch],
    repeats: int,
    progress: Progress = no_progress,
    between: Callable[[], object] = lambda: None,
) -> None:
    """Time every load on every server. They take turns, so that a slow minute of the machine falls on all alike."""
    loads = watches[0].loads
    for step in range(repeats * len(loads)):
        progress(step, repeats * len(loads), "loads timed")
        repeat, index = divmod(step, len(loads))
        for watch in watches[:: -1 if repeat % 2 else 1]:
            watch.time(loads[index])
        between()


def summarise(load: Load, repeats: Sequence[Repeat]) -> Timed:
    requests = [request for repeat in repeats for request in repeat.requests]
    seconds, outputs = sum(repeat.seconds for repeat in repeats), sum(request.output_tokens for request in requests)
    after_first = [(r.arrivals[-1] - r.arrivals[0]) / (r.output_tokens - 1) for r in requests if r.output_tokens > 1]
    return Timed(
        load,
        ttft_ms=_latency([request.arrivals[0] for request in requests]),
        tpot_ms=_latency(after_first),
        itl_ms=_latency([gap for request in requests for gap in np.diff(request.arrivals)]),
        requests_per_s=len(requests) / seconds,
        output_tokens_per_s=outputs / seconds,
        total_tokens_per_s=(outputs + len(requests) * load.prompt_tokens) / seconds,
        by_repeat=[sum(request.output_tokens for request in repeat.requests) / repeat.seconds for repeat in repeats],
    )


def _latency(seconds: Sequence[float]) -> Latency:
    ms = 1000 * np.array(seconds or [0.0])
    return Latency(float(ms.mean()), float(np.median(ms)), float(np.percentile(ms, 99)))


def _time_request(server: Completions, prompt: list[int], wanted: int, options: dict[str, bool]) -> Request:
    start = time.perf_counter()
    arrivals, counted, ending = [], None, None
    for chunk in server.stream(prompt, max_tokens=wanted, **options):
        if chunk.get("choices"):
            arrivals.append(time.perf_counter() - start)
            ending = chunk["choices"][0].get("finish_reason") or ending
        if chunk.get("usage"):
            counted = chunk["usage"].get("completion_tokens")
    generated = counted or (wanted if ending == "length" else len(arrivals))
    # A server without ignore_eos may come to an end of its own. Anything else that is short was cut off.
    if not arrivals or (generated < wanted and ending != "stop"):
        raise KilnError(f"The server generated {generated} of the {wanted} tokens asked for.")
    return Request(arrivals, generated)
