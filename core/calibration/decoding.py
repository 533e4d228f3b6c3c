"""Attention as vllm-gaudi computes it while decoding from an FP8 cache, for many tokens at once."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kiln.core.numerics.grid import as_served
from kiln.kernels.attention import BLOCK, Rounding


def mix_from_cache(scores: Tensor, values: Tensor, oldest: int, sinks: Tensor | None, rounding: Rounding) -> Tensor:
    """Scores [heads, rows, keys] and values [kv heads, keys, size], from position `oldest` on -> [heads, rows, size].

    Each block of the cache has a softmax of its own, whose weights and result are rounded at scale 1.
    """

    def unscaled(x: Tensor) -> Tensor:
        return as_served(x.bfloat16(), 1.0, rounding.limit).float()

    heads, rows, keys = scores.shape
    edges = oldest % BLOCK, -(oldest + keys) % BLOCK
    scores = pad(scores.bfloat16(), edges, value=-torch.inf).view(len(values), -1, (sum(edges) + keys) // BLOCK, BLOCK)
    scores = scores.transpose(1, 2)  # [kv heads, blocks, their heads' rows, BLOCK]
    peaks = scores.amax(-1, keepdim=True).clamp_min(-1e30)  # a row may see nothing of a block
    weights = (scores - peaks).exp()
    mixed = (unscaled(weights) @ pad(values.float(), (0, 0, *edges)).unflatten(1, (-1, BLOCK))).bfloat16()

    peak = peaks.amax(1, keepdim=True).float()
    sink = peak - torch.inf if sinks is None else sinks.float().repeat_interleave(rows).view(peak.shape)
    peak, coarse = peak.maximum(sink), unscaled if rounding.rounds_sums else Tensor.float
    shares = (peaks - peak).exp()
    own = shares * weights.sum(-1, keepdim=True)
    total = coarse((sink - peak).exp() + coarse(own).sum(1, keepdim=True))
    return unscaled(mixed * (shares / total.maximum(own)).bfloat16()).sum(1).view(heads, rows, -1)
