"""Attention over samples packed end to end, so that no padding exists to reach a statistic."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kiln.core.calibration.decoding import mix_from_cache
from kiln.core.errors import InputError
from kiln.core.numerics.grid import as_served
from kiln.kernels.attention import Rounding

# transformers makes masks only for the second.
PACKED, MASKED = "kiln_packed", "kiln_masked"
# Arguments that say nothing, or nothing that the mask or the config does not.
WITHOUT_EFFECT = frozenset({"position_ids", "cache_position", "sliding_window", "is_causal", "return_dict"})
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
    """How samples lie in a packed sequence, and what becomes of their attention."""

    lengths: tuple[int, ...]
    shared: tuple[int, ...]  # tokens that come before each, and are the first of the last sample that shares none
    observe: Callable[[AttentionTensors], None] | None = None
    cache: Rounding | None = None  # every token is computed as if it were decoded from this FP8 cache


PACKING: ContextVar[Packing] = ContextVar("packing")  # not every layer passes its arguments on


@dataclass(frozen=True)
class Mask:
    """One of transformers' masks as its rule, since a long sample's tensor would take gigabytes."""

    allows: Callable[..., Tensor]  # batch, head, query and key, as indices that broadcast

    def __getitem__(self, index: tuple[slice, ...]) -> "Mask":
        """Gemma 4 takes the rows whose logits are wanted, which are all."""
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in index):
            raise InputError("This family changes its own mask, as sparse attention does, which Kiln does not compute.")
        return self

    def rows(self, first: int, last: int, keys: int, device: torch.device) -> Tensor:
        zero, places = torch.zeros(1, 1, dtype=torch.long, device=device), torch.arange(keys, device=device)
        return self.allows(zero, zero, places[first:last, None], places[None]).expand(last - first, keys)


def make_mask(*, mask_function: Callable[..., Tensor], **_: Any) -> Mask:
    return Mask(mask_function)


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: [1, heads, tokens, head size] in, [1, tokens, heads, head size] out.

    `s_aux` holds each head's sink: a score that takes part in the softmax, and has no value.
    """
    _check_arguments(module, attention_mask, others)
    q, k, v, packing = query[0], key[0], value[0], PACKING.get()
    scaling, window, cache = scaling or q.shape[2] ** -0.5, _window(module), packing.cache
    is_plain = (
        not (packing.observe or cache or softcap or attention_mask) and s_aux is None and q.shape[2] == v.shape[2]
    )
    output, least_peak = q.new_empty(q.shape[1], len(q), v.shape[2]), q.new_ones(len(q), dtype=torch.float32)
    for span, keys, values in _samples(packing, k, v):
        queries = q[:, span]
        if is_plain and q.is_cpu and queries.shape[1] == keys.shape[1] <= (window or keys.shape[1]):
            arguments = queries[None], keys[None], values[None]
            mixed = scaled_dot_product_attention(*arguments, is_causal=True, scale=scaling, enable_gqa=True)
            output[span] = mixed[0].transpose(0, 1)
            continue
        if q.is_cpu:  # each block has a shape of its own, for which torch would build a BF16 kernel anew
            queries, keys, values = queries.float(), keys.float(), values.float()
        queries = queries * scaling
        if cache:
            queries = as_served(as_served(queries, 1.0, cache.limit), cache.q_scale, cache.limit)
            keys, values = as_served(keys, cache.k_scale, cache.limit), as_served(values, cache.v_scale, cache.limit)
        for first, last, oldest, newest, hide in (
            _masked_blocks(attention_mask, queries)
            if attention_mask
            else _causal_blocks(queries, keys.shape[1], window)
        ):
            grouped = queries[:, first:last].reshape(len(k), -1, q.shape[2])
            scores = torch.bmm(grouped, keys[:, oldest:newest].mT).view(len(q), last - first, -1)
            if softcap:
                scores = (scores / softcap).tanh() * softcap  # not in place: tuning takes gradients through this
            scores[:, :, -hide.shape[1] :] += hide
            if cache:
                mixed = mix_from_cache(scores, values[:, oldest:newest], oldest, s_aux, cache)
            else:
                mixed, peak = _mix(scores, values[:, oldest:newest], s_aux)
                least_peak = torch.minimum(least_peak, peak)
            output[span.start + first : span.start + last] = mixed.transpose(0, 1)

    if packing.observe:
        # A row's largest probability is 1 / its denominator.
        packing.observe(AttentionTensors(q, k, v, scaling, 1 / least_peak))
    return output[None], None


def _samples(packing: Packing, k: Tensor, v: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Where each sample's queries lie, and all its keys and values."""
    start = lead = 0
    for length, shared in zip(packing.lengths, packing.shared, strict=True):
        span, lead = slice(start, start + length), lead if shared else start
        keys, values = (
            torch.cat([x[:, lead : lead + shared], x[:, span]], 1) if shared else x[:, span] for x in (k, v)
        )
        yield span, keys, values
        start += length


def _mix(scores: Tensor, values: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """[heads, rows, keys] -> [heads, rows, size], and by head the least of the rows' largest probabilities."""
    heads, rows, keys = scores.shape
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(-1, 1, 1).expand(-1, rows, 1)], -1)
    weights = scores.softmax(-1)
    mixed = torch.bmm(weights[:, :, :keys].reshape(len(values), -1, keys), values)
    return mixed.view(heads, rows, -1), weights.detach().amax(-1).amin(-1)


# A run of queries, the run of keys that they may see, and what is added to the scores of the last of those keys.
Block = tuple[int, int, int, int, Tensor]


def _causal_blocks(q: Tensor, keys: int, window: int | None) -> Iterator[Block]:
    """The queries are those of the last tokens."""
    future, before = q.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu(1), keys - q.shape[1]
    for first in range(before, keys, QUERY_BLOCK):
        last = min(first + QUERY_BLOCK, keys)
        oldest, hide = max(0, first - window + 1) if window else 0, future[: last - first, : last - first]
        if window and last - oldest > window:
            hidden = q.new_full((last - first, last - oldest), -torch.inf)
            hide = hidden.triu(first - oldest + 1) + hidden.tril(first - oldest - window)
        yield first - before, last - before, oldest, last, hide


def _masked_blocks(mask: Mask, q: Tensor) -> Iterator[Block]:
    tokens = q.shape[1]
    for first in range(0, tokens, QUERY_BLOCK):
        last = min(first + QUERY_BLOCK, tokens)
        allowed = mask.rows(first, last, tokens, q.device)
        oldest, newest = allowed.any(0).nonzero()[[0, -1], 0].tolist()
        yield first, last, oldest, newest + 1, torch.where(allowed[:, oldest : newest + 1], 0, -torch.inf).to(q.dtype)


def _window(module: Any) -> int | None:
    """As vLLM decides, whatever the family. In transformers, Llama has no window, and Mistral one in every layer."""
    layer_types = getattr(module.config, "layer_types", None)
    slides = not layer_types or layer_types[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def _check_arguments(module: Any, mask: Any, others: dict[str, Any]) -> None:
    unknown = [name for name, value in others.items() if name not in WITHOUT_EFFECT and _is_set(value)]
    if unknown := unknown + (["a mask of its own"] if isinstance(mask, Tensor) else []):
        raise InputError(
            f"{type(module).__name__} gives its attention {' and '.join(unknown)}, which Kiln does not compute, so "
            "this family's ranges would be wrong."
        )


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) or bool(value)
