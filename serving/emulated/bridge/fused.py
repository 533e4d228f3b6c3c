"""Intel's fused kernels, `hpex`: attention, rotary embedding and the RMS norm. Each computes in float32."""

import enum

import torch
from torch import Tensor
from torch.nn import functional

from .card import decode, encode, lacks

NO_WINDOW = (-1, -1)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float | None,
    window: tuple[int, int],
    sinks: Tensor | None,
) -> Tensor:
    """[batch, heads, tokens, size] each. Padding is on the right, so no real token attends to it."""
    tokens = q.shape[-2]
    if (causal or window != NO_WINDOW) and (bias is not None or tokens != k.shape[-2]):
        lacks("causal attention over an earlier context without a mask, whose padding only the card's kernel knows")
    if window != NO_WINDOW:
        bias, causal = torch.ones(tokens, tokens, dtype=torch.bool).tril().triu(-window[0]), False
    elif bias is not None:
        bias = bias.float()
    if sinks is not None:  # a further key without a value, whose score is the head's sink
        if causal:
            bias, causal = torch.ones(tokens, tokens, dtype=torch.bool).tril(), False
        scores = q.new_zeros(*q.shape[:-1], k.shape[-2])
        if bias is not None:
            scores = scores + (torch.where(bias, 0, -torch.inf) if bias.dtype == torch.bool else bias)
        bias = torch.cat([scores, sinks.float().view(*q.shape[1:-2], 1, 1).expand(*q.shape[:-1], 1)], -1)
        k, v = (functional.pad(part, (0, 0, 0, 1)) for part in (k, v))
    return functional.scaled_dot_product_attention(
        q, k, v, bias, is_causal=causal, scale=scale, enable_gqa=True
    ).bfloat16()


class FusedSDPA:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None = None,
        dropout: float = 0.0,
        causal: bool = False,
        scale: float | None = None,
        softmax_mode: str | None = None,
        recompute: bool | None = None,
        lengths: Tensor | None = None,
        padding_side: str = "left",
        returns_dropout: bool = False,
        returns_weights: bool = False,
        window: tuple[int, int] = NO_WINDOW,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if dropout or returns_dropout or returns_weights:
            lacks("attention with dropout")
        if lengths is not None and not (causal and padding_side == "right"):
            lacks("attention whose padding is given by lengths alone")
        return _attend(q.float(), k.float(), v.float(), bias, causal, scale, window, sinks)


def fp8_fused_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    d_scale_q: Tensor,
    d_scale_k: Tensor,
    d_scale_v: Tensor,
    q_scale_s: Tensor,
    d_scale_s: Tensor,
    q_scale_o: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_mode: str | None = None,
    is_amax_s: bool = False,
    valid_seq_len: Tensor | None = None,
    seq_padding_type: str = "left",
) -> tuple[Tensor, None, None]:
    """The softmax's weights stay in float32, so their scales go unused: how the card rounds them is not published."""
    if is_amax_s:
        lacks("attention that measures its softmax")
    queries, keys, values = (decode(x) * factor for x, factor in ((q, d_scale_q), (k, d_scale_k), (v, d_scale_v)))
    options = (attn_mask, dropout_p, is_causal, scale, softmax_mode, None, valid_seq_len, seq_padding_type)
    mixed = FusedSDPA.apply(queries, keys, values, *options)
    return mixed if q_scale_o is None else encode(mixed.float() * q_scale_o), None, None


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0  # a channel turns with the one half a head away
    PAIRWISE = 1  # with its neighbour


def apply_rotary_pos_emb(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None, offset: int, mode: RotaryPosEmbeddingMode
) -> Tensor:
    if positions is not None or offset:
        lacks("a rotary embedding that looks its angles up")
    shape, axis = ((2, -1), -2) if mode is RotaryPosEmbeddingMode.BLOCKWISE else ((-1, 2), -1)
    first, second = x.float().unflatten(-1, shape).unbind(axis)
    return (x.float() * cos + torch.stack([-second, first], axis).flatten(-2) * sin).to(x.dtype)


class FusedRMSNorm:
    @staticmethod
    def apply(x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), gain.shape, gain.float(), eps).to(x.dtype)
