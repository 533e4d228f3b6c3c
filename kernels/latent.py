"""A whole step of latent attention (MLA): store each new token's one vector, then attend to those as keys and values.

All heads share the cache, [blocks, block size, D] in FP8, BF16 or float32. Its rows are stored as they are, so callers
may read them. A token's result is the same bit for bit whatever its batch or its chunking.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kiln.kernels.attention import NO_ROUNDING, AttentionSettings, Batch, reference_decode
from kiln.kernels.launch import launch


class Pooled(NamedTuple):
    """Further rows that join the same softmax: DeepSeek V4's summaries of earlier tokens."""

    cache: Tensor  # [blocks, rows per block, D], BF16 or float32
    block_table: Tensor  # int32 [requests, most blocks]
    chosen: Tensor  # int32 [T, n]: rows of the token's own request; a negative one is passed over


def latent_attention(
    q: Tensor,
    latent: Tensor,
    cache: Tensor,
    batch: Batch,
    settings: AttentionSettings,
    value_width: int,
    pooled: Pooled | None = None,
) -> Tensor:
    """`q` [T, heads, D] and `latent` [T, D], BF16 or float32 -> [T, heads, value_width], from each row's first values.

    An FP8 cache needs `settings.rounding`, whose `k_scale` serves for keys and values alike. Every token is then
    rounded as a decode step is.
    """
    rounding = settings.rounding
    if settings.soft_cap or (rounding and rounding.k_scale != rounding.v_scale):
        raise ValueError("latent attention has no soft cap, and one scale for keys and values")
    out = torch.empty(*q.shape[:2], value_width, dtype=q.dtype)
    pages = (cache, batch.block_table, *(pooled or (None, None, None)))
    scores = (settings.sinks, settings.softmax_scale, settings.window or 0, *(rounding or NO_ROUNDING))
    launch("latent_attention", out, q, latent, batch.slots, batch.query_starts, batch.lengths, *pages, *scores)
    return out


def reference_latent_attention(
    q: Tensor,
    latent: Tensor,
    settings: AttentionSettings,
    value_width: int,
    pooled: Tensor | None = None,
    chosen: Tensor | None = None,
) -> Tensor:
    """Attention for one request: `latent` holds its tokens so far, `q` the last few, and `pooled` its summaries."""
    queries, rows = q.float(), latent.float()
    if rounding := settings.rounding:
        keys, steps = rows[:, None].expand(-1, q.shape[1], -1), enumerate(q, start=len(rows) - len(q) + 1)
        mixed = [reference_decode(query, keys[:end], keys[:end], settings, rounding) for end, query in steps]
        return torch.stack(mixed)[..., :value_width].to(q.dtype)
    distance = torch.arange(len(rows) - len(q), len(rows))[:, None] - torch.arange(len(rows))
    seen = (distance >= 0) & (distance < (settings.window or len(rows)))
    if pooled is not None and chosen is not None:
        rows = torch.cat([rows, pooled.float()])
        seen = torch.cat([seen, (chosen[:, :, None] == torch.arange(len(pooled))).any(dim=1)], dim=1)
    scores = (queries @ rows.T * settings.softmax_scale).masked_fill(~seen[:, None], -torch.inf)
    if settings.sinks is not None:
        scores = torch.cat([scores, settings.sinks[None, :, None].expand(len(q), -1, 1)], dim=-1)
    return (scores.softmax(dim=-1)[..., : len(rows)] @ rows[:, :value_width]).to(q.dtype)
