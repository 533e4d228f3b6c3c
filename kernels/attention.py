"""A whole attention step over a paged cache: store the new keys and values, then attend causally.

One call serves any mix of prefill, chunked prefill and decode. The cache is [blocks, kv_heads, block_size,
2 * head_size], BF16 or FP8, with a block size that is a multiple of 32. How a block is arranged inside is the kernel's
own affair: only this operator reads and writes it, and callers may only copy whole blocks.

An FP8 cache is read as vllm-gaudi reads it. A request with one new token is decoding, and is rounded as
`reference_decode` says. A prompt's new tokens see each other in BF16, and only earlier ones through the cache.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kiln.kernels.fp8 import reference_to_fp8
from kiln.kernels.launch import launch

PAGE = 32
BLOCK = 128  # tokens, of vllm-gaudi's cache


class Rounding(NamedTuple):
    """An FP8 cache's range and static scales."""

    limit: float
    q_scale: float
    k_scale: float
    v_scale: float
    rounds_sums: bool = False  # whether decoding rounds the softmax's denominator to FP8 too

    def rounded(self, x: Tensor, scale: float = 1.0) -> Tensor:
        return reference_to_fp8(x, scale, self.limit).float() * scale


NO_ROUNDING = Rounding(0, 1, 1, 1)


def rounds_sums(target: str, model_type: str) -> bool:
    """Whether decoding rounds the softmax's denominator. Gaudi 3 has a fused kernel, which Qwen2 does not get."""
    return target == "gaudi2" or model_type == "qwen2"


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
    launch("attention", out, q, k, v, cache, *batch, *scores, *(settings.rounding or NO_ROUNDING))


def cached(cache: Tensor, blocks: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """A request's keys and values, [length, kv_heads, D], as the cache holds them."""
    size = cache.shape[-1] // 2
    used = cache[blocks[: -(-length // cache.shape[2])].long()].transpose(0, 1)
    values, keys = used.reshape(len(used), -1, 2, PAGE * size).unbind(2)
    keys = keys.unflatten(2, (size, PAGE)).mT
    return keys.flatten(1, 2)[:, :length].transpose(0, 1), values.reshape(len(used), -1, size)[:, :length].transpose(
        0, 1
    )


def reference_attention(q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings) -> Tensor:
    """One step of one request: `k` and `v` hold all its tokens so far, and `q` the new ones."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if rounding := settings.rounding:
        if len(q) == 1:
            return reference_decode(q[0], k, v, settings, rounding)[None].to(q.dtype)
        earlier = len(k) - len(q)
        k[:earlier] = _bf16(rounding.rounded(k[:earlier], rounding.k_scale))
        v[:earlier] = _bf16(rounding.rounded(v[:earlier], rounding.v_scale))
    scores = _capped(torch.einsum("qhd,khd->hqk", q.float(), k) * settings.softmax_scale, settings.soft_cap)
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = scores.masked_fill((distance < 0) | (distance >= (settings.window or len(k))), -torch.inf)
    if settings.sinks is not None:
        scores = torch.cat([scores, settings.sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(dim=-1)[..., : len(k)], v).to(q.dtype)


def reference_decode(q: Tensor, k: Tensor, v: Tensor, settings: AttentionSettings, rounding: Rounding) -> Tensor:
    """The last token's `q` [heads, D] over an FP8 cache of `k` and `v` [T, heads, D].

    Each block has a softmax of its own. The plugin spreads the query over the blocks, and gathers their results, by
    FP8 products that have no scales. So those are rounded at scale 1, as the softmax's weights are.
    """

    def unscaled(x: Tensor) -> Tensor:
        return rounding.rounded(_bf16(x))

    q = rounding.rounded(unscaled(q.float() * settings.softmax_scale), rounding.q_scale)
    k, v = rounding.rounded(k, rounding.k_scale), rounding.rounded(v, rounding.v_scale)
    begin, blocks = max(len(k) - (settings.window or len(k)), 0), []
    for base in range(begin // BLOCK * BLOCK, len(k), BLOCK):
        seen = slice(max(base, begin), base + BLOCK)
        scores = _bf16(_capped(torch.einsum("hd,khd->hk", q, k[seen]), settings.soft_cap))
        weights = _bf16(_bf16(scores - scores.amax(dim=1, keepdim=True)).exp())
        mixed = torch.einsum("hk,khd->hd", unscaled(weights), v[seen])
        blocks.append((scores.amax(dim=1), _bf16(weights.sum(dim=1)), _bf16(mixed)))
    peaks, sums, mixed = map(torch.stack, zip(*blocks, strict=True))

    sinks = torch.full_like(peaks[0], -torch.inf) if settings.sinks is None else settings.sinks
    peak = peaks.amax(dim=0).maximum(sinks)
    narrow, coarse = (_bf16, unscaled) if rounding.rounds_sums else (Tensor.float, Tensor.float)
    shares = narrow(narrow(peaks - peak).exp())
    own = narrow(shares * sums)
    total = coarse((sinks - peak).exp() + coarse(own).sum(dim=0))
    return unscaled(mixed * _bf16(shares / total.maximum(own))[..., None]).sum(dim=0)


def _bf16(x: Tensor) -> Tensor:
    return x.bfloat16().float()


def _capped(scores: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(scores / cap) if cap else scores
