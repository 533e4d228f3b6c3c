"""Attention over samples packed end to end, so that no padding exists to reach a statistic."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kiln.core.errors import InputError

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
    """The lengths of the samples in a packed sequence, and who observes their attention."""

    lengths: tuple[int, ...]
    observe: Callable[[AttentionTensors], None] | None = None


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
    heads, tokens, size = q.shape
    kv_heads, scaling = k.shape[0], scaling or size**-0.5
    output = q.new_empty(tokens, heads, v.shape[2])
    least_peak = q.new_ones(heads)
    for first, last, oldest, newest, hide in (
        _masked_blocks(attention_mask, q) if attention_mask else _causal_blocks(packing.lengths, _window(module), q)
    ):
        rows = last - first
        grouped = (q[:, first:last] * scaling).reshape(kv_heads, -1, size)
        scores = torch.bmm(grouped, k[:, oldest:newest].mT).view(heads, rows, -1)
        if softcap:
            scores = (scores / softcap).tanh() * softcap  # not in place: tuning takes gradients through this
        scores[:, :, -hide.shape[1] :] += hide
        if s_aux is not None:
            scores = torch.cat([scores, s_aux.view(-1, 1, 1).expand(-1, rows, 1)], -1)
        weights = scores.softmax(-1)
        least_peak = torch.minimum(least_peak, weights.amax(-1).amin(-1))
        weights = weights[:, :, : newest - oldest].reshape(kv_heads, -1, newest - oldest)
        output[first:last] = torch.bmm(weights, v[:, oldest:newest]).view(heads, rows, -1).transpose(0, 1)

    if packing.observe:
        # A row's largest probability is 1 / its denominator.
        packing.observe(AttentionTensors(q, k, v, scaling, 1 / least_peak))
    return output[None], None


# A run of queries, the run of keys that they may see, and what is added to the scores of the last of those keys.
Block = tuple[int, int, int, int, Tensor]


def _causal_blocks(lengths: tuple[int, ...], window: int | None, like: Tensor) -> Iterator[Block]:
    future, start = like.new_full((QUERY_BLOCK, QUERY_BLOCK), -torch.inf).triu(1), 0
    for length in lengths:
        for first in range(start, start + length, QUERY_BLOCK):
            last = min(first + QUERY_BLOCK, start + length)
            oldest, hide = max(start, first - window + 1) if window else start, future[: last - first, : last - first]
            if window and last - oldest > window:
                hidden = like.new_full((last - first, last - oldest), -torch.inf)
                hide = hidden.triu(first - oldest + 1) + hidden.tril(first - oldest - window)
            yield first, last, oldest, last, hide
        start += length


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
