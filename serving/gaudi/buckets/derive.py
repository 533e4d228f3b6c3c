"""Derive few buckets that fit given lengths closely, and still cover every shape within the limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kiln.core.checkpoint.source import locate_model
from kiln.core.data.sampling import MAX_TOTAL_TOKENS, draw_samples
from kiln.core.data.sources import Source, resolve_source
from kiln.core.errors import InputError
from kiln.core.evaluation.tokenizer import load_tokenizer
from kiln.serving.gaudi.buckets.bucket_file import is_bucket_file, write_buckets
from kiln.serving.gaudi.buckets.default import default_buckets
from kiln.serving.gaudi.buckets.shapes import BLOCK, Cost, Limits, Shape, Shapes, cost_of, traffic_shapes

# A further size must save this share of the work, to be worth its graphs.
LEAST_SAVING = 0.03
MOST_CANDIDATES = 256
MOST_SEQUENCES = 4096
CONTEXT_GROWTH = 4


@dataclass(frozen=True)
class BucketPlan:
    lengths: Sequence[int]  # of the prompts
    limits: Limits
    buckets: Shapes
    derived: Cost
    default: Cost


def derive_bucket_file(
    model: str, data: str, output: Path, rows: int, output_tokens: int, length: int | None, seqs: int, chunk: int
) -> BucketPlan:
    """Write buckets for the prompts in `data`. The last three are `Limits`; no `length` fits the longest prompt."""
    if output.exists() and not is_bucket_file(output):
        raise InputError(f"{output} exists and is not a file of Kiln's buckets. Choose another with -o.")
    source, located = resolve_source(data), locate_model(model)
    config = located.read_config()
    positions = int(config.get("text_config", config).get("max_position_embeddings", 1 << 17))
    lengths = prompt_lengths(source, load_tokenizer(located), rows, length or positions)
    fitting = min(math.ceil((max(lengths) + output_tokens) / BLOCK) * BLOCK, positions)
    plan = plan_buckets(lengths, output_tokens, Limits(length or fitting, seqs, chunk))
    write_buckets(output, plan.buckets, plan.limits)
    return plan


def prompt_lengths(source: Source, tokenizer: Any, rows: int, longest: int, column: str | None = None) -> list[int]:
    rows = min(rows, MAX_TOTAL_TOKENS // longest)
    return list(map(len, draw_samples(source, tokenizer, count=rows, max_tokens=longest, column=column).tokens))


def plan_buckets(lengths: Sequence[int], output_tokens: int, limits: Limits) -> BucketPlan:
    if min(limits.max_model_len, limits.max_num_batched_tokens) < BLOCK or limits.max_num_seqs > MOST_SEQUENCES:
        raise InputError(f"Buckets need limits of at least {BLOCK} tokens, and at most {MOST_SEQUENCES} sequences.")
    traffic = traffic_shapes(lengths, output_tokens, limits)
    longest_query = min(limits.max_num_batched_tokens, limits.max_model_len)
    queries = best_sizes([query for _, query, _ in traffic.prompt], BLOCK, longest_query)
    prompt = _prompt_buckets(queries, limits.max_model_len)
    decode, below = [], 0
    for batch in sorted({min(1 << power, limits.max_num_seqs) for power in range(16)}):
        blocks = [total for size, _, total in traffic.decode if below < size <= batch]
        decode += [(batch, 1, size) for size in best_sizes(blocks, batch, batch * limits.blocks_per_request)]
        below = batch
    buckets = Shapes(prompt, decode)
    return BucketPlan(lengths, limits, buckets, cost_of(buckets, traffic), cost_of(default_buckets(limits), traffic))


def _prompt_buckets(queries: list[int], longest: int) -> list[Shape]:
    """Give each query size a ladder of contexts, since any prompt may find its opening in the prefix cache.

    Warm-up cuts a context to what fits beside its query, and warms the bucket that this lands in. So the top context
    is warmed only if no rung lies between, and only beside a query that leaves room for a block.
    """
    top, roomy = math.ceil((longest - 1) / BLOCK), longest - BLOCK
    buckets = []
    for query in sorted({*queries, *([roomy] if 0 < roomy < queries[-1] else [])}):
        room = (longest - query) // BLOCK
        rungs = [rung for rung in (CONTEXT_GROWTH**power for power in range(1, 16)) if 2 * rung <= top and rung < room]
        buckets += [(1, query, context) for context in ([0, *rungs, top] if room else [0])]
    return buckets


def best_sizes(values: Sequence[int], step: int, top: int) -> list[int]:
    """Multiples of `step`, and `top`, with the least padding for their number. Sizes are added while they pay."""
    rounded = np.sort(np.minimum(np.ceil(np.array(values) / step).astype(np.int64) * step, top))
    thinned = rounded[np.linspace(0, len(rounded) - 1, min(len(rounded), MOST_CANDIDATES)).astype(int)]
    sizes = np.unique(np.append(thinned, top))
    covered = np.searchsorted(rounded, sizes, side="right")
    # work[i, j]: of the values above size i, up to size j, when all are padded to j
    work = np.where(sizes[:, None] < sizes, (covered - covered[:, None]) * sizes, np.inf)
    least, paths = (covered * sizes).astype(float), [[int(size)] for size in sizes]
    while True:
        totals = least[:, None] + work
        if not totals[:, -1].min() < least[-1] * (1 - LEAST_SAVING):
            return paths[-1]
        paths = [[*paths[before], int(size)] for before, size in zip(totals.argmin(0), sizes, strict=True)]
        least = totals.min(0)
