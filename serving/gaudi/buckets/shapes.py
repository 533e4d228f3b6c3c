"""Buckets, the shapes that traffic brings, and what padding the one to the other wastes."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

BLOCK = 128
DRAWS_PER_BATCH_SIZE = 32

Shape = tuple[int, int, int]  # batch, query tokens, context blocks; in decoding, the blocks of the whole batch


@dataclass(frozen=True)
class Limits:
    """The vLLM flags that a set of buckets depends on."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

    @property
    def blocks_per_request(self) -> int:
        return math.ceil(self.max_model_len / BLOCK)


@dataclass(frozen=True)
class Shapes:
    prompt: list[Shape]
    decode: list[Shape]


@dataclass(frozen=True)
class Cost:
    graphs: int
    prompt_padding: float  # share of the computed prompt tokens
    decode_padding: float  # share of the cache blocks that decoding reads
    uncovered: int  # shapes that would be compiled in the middle of a request


def traffic_shapes(lengths: Sequence[int], output_tokens: int, limits: Limits) -> Shapes:
    """The shapes that these prompts bring: in chunks with no cached prefix, and in seeded batches of every size."""
    lengths = [min(length, limits.max_model_len - 1) for length in lengths]
    chunk, generator = limits.max_num_batched_tokens, random.Random(0)
    # A last chunk of one token is padded like any other.
    prompt = [(1, min(chunk, n - done), math.ceil(done / BLOCK)) for n in lengths for done in range(0, n, chunk)]

    def blocks() -> int:
        context = generator.choice(lengths) + generator.randint(1, output_tokens)
        return math.ceil(min(context, limits.max_model_len) / BLOCK)

    pool = np.array([blocks() for _ in range(4096)])
    draws = np.random.default_rng(0)
    decode = [
        (batch, 1, int(total))
        for batch in range(1, limits.max_num_seqs + 1)
        for total in draws.choice(pool, (DRAWS_PER_BATCH_SIZE, batch)).sum(1)
    ]
    return Shapes(prompt, decode)


def cost_of(buckets: Shapes, traffic: Shapes) -> Cost:
    prompt, missed_prompts = _padding(buckets.prompt, traffic.prompt, dimension=1)
    decode, missed_decodes = _padding(buckets.decode, traffic.decode, dimension=2)
    return Cost(len(buckets.prompt) + len(buckets.decode), prompt, decode, missed_prompts + missed_decodes)


def _padding(buckets: list[Shape], shapes: list[Shape], dimension: int) -> tuple[float, int]:
    """The padded share, and how many shapes no bucket fits. The plugin takes the first that does, in sorted order."""
    ordered = np.array(sorted(buckets))
    used = padded = missed = 0
    for shape, count in zip(*np.unique(np.array(shapes), axis=0, return_counts=True), strict=True):
        fits = (ordered >= shape).all(1)
        if fits.any():
            used += count * shape[dimension]
            padded += count * ordered[fits.argmax(), dimension]
        else:
            missed += count
    return float(1 - used / padded) if padded else 0.0, int(missed)
