"""The buckets of vllm-gaudi's default strategy, `exp`: with prefix caching on, and a KV cache that is large enough."""

import math

from kiln.serving.gaudi.buckets.shapes import BLOCK, Limits, Shapes

LONG_CONTEXT = 8192  # from here on, the plugin fits its last context bucket to each query


def default_buckets(limits: Limits) -> Shapes:
    length, seqs, chunk = limits.max_model_len, limits.max_num_seqs, limits.max_num_batched_tokens
    is_long = length >= LONG_CONTEXT
    most_context = max(1, (length - (chunk if is_long else BLOCK)) // BLOCK)
    contexts = {0, *_geometric(1, most_context, max(2, _doublings(most_context) + 1))}
    prompt = {
        (1, query, (length - query) // BLOCK if is_long and context == max(contexts) else context)
        for query in _geometric(BLOCK, chunk, _doublings(chunk))
        for context in contexts
        if query <= min(length, chunk)
    }
    most_blocks = limits.blocks_per_request * seqs
    decode = {
        (batch, 1, min(blocks, batch * limits.blocks_per_request))
        for batch in {1, *_geometric(2, seqs, _doublings(seqs) + 1)}
        for blocks in {1, *_geometric(seqs, most_blocks, _doublings(most_blocks) + 1)}
        if batch <= blocks
    }
    return Shapes(sorted(prompt), sorted(decode))


def _doublings(value: int) -> int:
    return math.ceil(math.log2(value))


def _geometric(step: int, top: int, count: int) -> list[int]:
    """`count` values from `step` to `top`, each rounded up to a multiple of `step`."""
    if count <= 1:
        return [top]
    growth = (step * (top / step) ** (1 / (count - 1) * index) for index in range(count))
    values = sorted({math.ceil(value / step) * step for value in growth})
    return [*values[:-1], min(values[-1], top)]
