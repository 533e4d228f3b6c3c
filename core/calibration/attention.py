"""Causal attention over samples packed end to end, so that no padding exists to reach a statistic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

IMPLEMENTATION = "kiln_packed"
QUERY_BLOCK = 64  # bounds the scores to [heads, 64, keys] and skips most of the masked half


@dataclass(frozen=True)
class AttentionTensors:
    """What one layer's attention computed with, for an observer."""

    q: Tensor  # [heads, tokens, head size], after any norm and rotation, before scaling
    k: Tensor  # [kv heads, tokens, head size]
    v: Tensor
    scaling: float
    denominator: Tensor  # [heads]: the largest sum over keys of exp(score - row maximum)


@dataclass(frozen=True)
class Packing:
    """The lengths of the samples in a packed sequence, and who observes their attention."""

    lengths: tuple[int, ...]
    observe: Callable[[AttentionTensors], None] | None = None


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    packing: Packing,
    scaling: float,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, head size] in, [1, tokens, heads, head size] out."""
    q, k, v = query[0], key[0], value[0]
    heads, tokens, size = q.shape
    kv_heads = k.shape[0]
    layer_types = getattr(module.config, "layer_types", None)
    # As vLLM decides, whatever the family. In transformers, Llama has no window, and Mistral one in every layer.
    slides = not layer_types or layer_types[module.layer_idx] == "sliding_attention"
    sliding_window = getattr(module.config, "sliding_window", None) if slides else None
    output = q.new_empty(tokens, heads, v.shape[2])
    least_peak = q.new_ones(heads)
    future = q.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu(1)

    start = 0
    for length in packing.lengths:
        for first in range(start, start + length, QUERY_BLOCK):
            last = min(first + QUERY_BLOCK, start + length)
            rows = last - first
            oldest = max(start, first - sliding_window + 1) if sliding_window else start
            grouped = (q[:, first:last] * scaling).reshape(kv_heads, -1, size)
            scores = torch.bmm(grouped, k[:, oldest:last].mT).view(heads, rows, -1)
            if softcap:
                scores = (scores / softcap).tanh() * softcap  # not in place: tuning takes gradients through this
            scores[:, :, -rows:] += future[:rows, :rows]
            if sliding_window and last - oldest > sliding_window:
                scores += torch.full_like(scores[0], -torch.inf).tril(first - oldest - sliding_window)
            weights = scores.softmax(-1)
            least_peak = torch.minimum(least_peak, weights.amax(-1).amin(-1))
            mixed = torch.bmm(weights.view(kv_heads, -1, last - oldest), v[:, oldest:last])
            output[first:last] = mixed.view(heads, rows, -1).transpose(0, 1)
        start += length

    if packing.observe:
        # A row's largest probability is 1 / its denominator.
        packing.observe(AttentionTensors(q, k, v, scaling, 1 / least_peak))
    return output[None], None
