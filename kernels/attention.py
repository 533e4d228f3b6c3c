"""A whole attention step over a paged cache: store the new keys and values, then attend causally.

One call serves any mix of prefill, chunked prefill and decode. The cache is [blocks, kv_heads, block_size,
2 * head_size], BF16 or FP8, with a block size that is a multiple of 32. How a block is arranged inside is the kernel's
own affair: only this operator reads and writes it, and callers may only copy whole blocks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kiln.kernels.fp8 import reference_to_fp8
from kiln.kernels.launch import launch

PAGE = 32


class Rounding(NamedTuple):
    """The static scales with which an FP8 cache rounds q, k and v. The softmax stays in float32."""

    limit: float
    q_scale: float
    k_scale: float
    v_scale: float


class Batch(NamedTuple):
    slots: Tensor  # int64 [T]: block * block_size + offset for each new token; negative stores nothing
    block_table: Tensor  # int32 [requests, most blocks]
    query_starts: Tensor  # int32 [requests + 1], from 0 to T
    lengths: Tensor  # int32 [requests]: tokens so far, the new ones included


@dataclass(frozen=True)
class AttentionSettings:
    softmax_scale: float
    window: int | None = None  # a token sees this many, itself included
    soft_cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # float32 [heads]: a score that joins the softmax but has no value
    rounding: Rounding | None = None


def paged_attention(
    out: Tensor, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, batch: Batch, settings: AttentionSettings
) -> None:
    """Store `k` and `v` [T, kv_heads, D], and write what `q` attends to into `out`, both [T, heads, D]. All BF16."""
    scores = (settings.sinks, settings.softmax_scale, settings.soft_cap or 0, settings.window or 0)
    launch("attention", out, q, k, v, cache, *batch, *scores, *(settings.rounding or (0, 1, 1, 1)))


def reference_attention(q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
    """Attention for one request: `k` and `v` hold all its tokens so far, and `q` the last few of them."""
    dtype = q.dtype
    if settings.rounding:
        limit, *scales = settings.rounding
        q, k, v = (reference_to_fp8(x, s, limit).float() * s for x, s in zip((q, k, v), scales, strict=True))
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * settings.softmax_scale
    if settings.soft_cap:
        scores = settings.soft_cap * torch.tanh(scores / settings.soft_cap)
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((distance < 0) | (distance >= (settings.window or len(k))), -torch.inf)
    if settings.sinks is not None:
        scores = torch.cat([scores, settings.sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1)[..., : len(k)], v).to(dtype)
