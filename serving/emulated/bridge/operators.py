"""`torch.ops.hpu`, as far as vllm-gaudi calls it. Names and arguments are Intel's; sums are in float32."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .card import FP8, FP8_MAX, decode, decode_weight, encode, lacks

Scale = Tensor | float
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": partial(functional.gelu, approximate="tanh"),
}


def cast_to_fp8_v2(
    values: Tensor, scale: Scale, stochastic: bool, is_amax: bool, dtype: torch.dtype
) -> tuple[Tensor, None]:
    if stochastic or is_amax or dtype != FP8:
        lacks("any cast to FP8 but that to the nearest E4M3")
    return encode(values.float() * scale), None


def cast_from_fp8(codes: Tensor, scale: Scale, dtype: torch.dtype) -> Tensor:
    return (decode(codes) * scale).to(dtype)


def convert_from_uint4(
    words: Tensor, scale: Tensor, zero_points: Tensor, dtype: torch.dtype, groups: Tensor | None = None
) -> Tensor:
    """[K, N / 8] -> [K, N]. An int32 holds eight columns, the first in its lowest bits. `groups` is each row's."""

    def unpacked(packed: Tensor) -> Tensor:
        return (packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15).flatten(-2)

    rows = (
        torch.arange(len(words)) // (len(words) // len(scale)) if groups is None or not len(groups) else groups.long()
    )
    return ((unpacked(words) - unpacked(zero_points)[rows]) * scale[rows].float()).to(dtype)


def fp8_gemm_v2(
    A: Tensor,
    trans_A: bool,
    B: Tensor,
    trans_B: bool,
    D: Tensor | None,
    out_dtype: torch.dtype,
    A_scale_inv: Scale | None = None,
    B_scale_inv: Scale | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
) -> Tensor:
    if accumulate or D is not None:
        lacks("an FP8 product that accumulates")
    left, right = decode(A), (decode_weight if isinstance(B, torch.nn.Parameter) else decode)(B)
    product = (left.mT if trans_A else left) @ (right.mT if trans_B else right)
    for scale in (A_scale_inv, B_scale_inv):
        if scale is not None:
            product *= scale
    return (product if bias is None else product + bias).to(out_dtype)


def mixture_of_experts(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w12: Sequence[Tensor],
    w3: Sequence[Tensor],
    permuted_weights: bool,
    activation: str,
    experts_min: int,
    experts_max: int,
    d_scale_hidden_states: Scale | None = None,
    d_scale_intermediate_hidden_states: Sequence[Scale] | None = None,
    d_scale_w12: Sequence[Scale] | None = None,
    d_scale_w3: Sequence[Scale] | None = None,
    chunk_size: int = 0,  # these two steer only how a card tiles the work
    total_experts: int = 0,
) -> Tensor:
    """The share of the experts `experts_min` to `experts_max`: in BF16, or in FP8 with static or token scales."""
    if len(hidden_states) != len(expert_routing_table) or len(w12) != experts_max - experts_min + 1:
        raise ValueError("The routing table does not fit the tokens, or the weights do not fit the range of experts.")
    activate = ACTIVATIONS.get(activation) or lacks(f"experts with the activation {activation}")

    def project(inputs: Tensor, weight: Tensor, scales: Sequence[Scale] | None, expert: int) -> Tensor:
        values = decode_weight(weight) if scales else weight.float()
        return inputs @ (values.T if permuted_weights else values) * (scales[expert] if scales else 1)

    outer = d_scale_hidden_states
    inputs = hidden_states.float() if outer is None else decode(hidden_states) * outer
    mixed = torch.zeros_like(inputs)
    for expert in range(len(w12)):
        tokens, slots = torch.where(expert_routing_table == experts_min + expert)
        if not len(tokens):
            continue
        gate, up = project(inputs[tokens], w12[expert], d_scale_w12, expert).chunk(2, dim=-1)
        inner = activate(gate) * up
        if outer is not None:
            static = d_scale_intermediate_hidden_states
            scale = static[expert] if static else inner.abs().amax(-1, keepdim=True).clamp_min(1e-8) / FP8_MAX
            inner = decode(encode(inner / scale)) * scale
        mixed[tokens] += project(inner, w3[expert], d_scale_w3, expert) * router_weights[tokens, slots, None].float()
    return mixed.bfloat16()


def biased_experts(
    hidden_states: Tensor,
    expert_routing_table: Tensor,
    router_weights: Tensor,
    w12: Sequence[Tensor],
    w3: Sequence[Tensor],
    w12_bias: Sequence[Tensor],
    w3_bias: Sequence[Tensor],
    permuted_weights: bool,
    experts_min: int,
    experts_max: int,
) -> Tensor:
    """gpt-oss's, as its model defines them: gate and up alternate, and are clamped."""
    mixed = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert, (first, down) in enumerate(zip(w12, w3, strict=True)):
        tokens, slots = torch.where(expert_routing_table == experts_min + expert)
        first, down = (weight.float().T if permuted_weights else weight.float() for weight in (first, down))
        both = hidden_states[tokens].float() @ first + w12_bias[expert]
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        inner = (up + 1) * gate * (1.702 * gate).sigmoid()
        mixed[tokens] += (inner @ down + w3_bias[expert]) * router_weights[tokens, slots, None].float()
    return mixed.bfloat16()


def block_softmax_adjustment(
    block_max: Tensor, block_sums: Tensor, block_groups: Tensor, batch_size: int, out_shape: Sequence[int]
) -> Tensor:
    """Each block's factor, with which the softmaxes of a request's blocks join into one."""
    maxima, sums = block_max.float().flatten(1), block_sums.float().flatten(1)  # [blocks, heads]
    request = block_groups.long().where(block_groups >= 0, batch_size)  # padding counts as one more
    rows = request[:, None].expand_as(maxima)
    largest = maxima.new_full((batch_size + 1, maxima.shape[1]), -torch.inf).scatter_reduce(0, rows, maxima, "amax")
    weights = (maxima - largest[request]).exp()
    totals = torch.zeros_like(largest).scatter_add(0, rows, sums * weights)
    return (weights / totals[request]).reshape(*out_shape).to(block_max.dtype)


OPERATORS = (
    cast_to_fp8_v2,
    cast_from_fp8,
    convert_from_uint4,
    fp8_gemm_v2,
    mixture_of_experts,
    block_softmax_adjustment,
)
# Intel Neural Compressor names the overload that it wants, by whether its scales are numbers or tensors.
OVERLOADS = {
    **dict.fromkeys((cast_to_fp8_v2, cast_from_fp8, fp8_gemm_v2), ("scalar",)),
    mixture_of_experts: [
        f"fp8_fused_weights{scales}{timing}" for scales in ("", "_scalars") for timing in ("", "_dynamic")
    ],
}
vars(mixture_of_experts)["bias_fused_weights"] = biased_experts
# Those that are called for other formats and settings. How a card computes them is not published.
MISSING = (
    *("block_softmax", "block_softmax_const_max", "sdpa_recomp_fwd", "fp8_sdpa_recomp_fwd"),
    *("softmax_fp8", "conv2d_fp8", "calculate_scale_for_cast"),
)
