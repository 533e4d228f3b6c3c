"""A whole layer of gated experts. Tokens are grouped by expert, so each chosen expert's weights are read once."""

from dataclasses import replace

import torch
from torch import Tensor

from kiln.kernels.launch import as_rows, launch
from kiln.kernels.linear import PackedWeight, Weight, reference_linear
from kiln.kernels.rowwise import Activation, activation_code, reference_gated_activation


def mix_experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    gate_up: PackedWeight,
    down: PackedWeight,
    activation: Activation = "silu",
    local_ids: Tensor | None = None,
) -> Tensor:
    """For each token, the sum of share * down(activation(gate(x)) * up(x)) over its chosen experts.

    `x` is BF16 [T, H], `ids` int32 [T, top_k] and `shares` float32 [T, top_k]. `gate_up` is a packed stack
    [E, 2 * I, H] and `down` one of [E, H, I]. Under expert parallelism, int32 `local_ids` gives each expert's place in
    the stacks, or -1 if another rank holds it. Every stage hands BF16 to the next.
    """
    out = torch.empty(x.shape, dtype=x.dtype)
    weights = (*gate_up.arguments, *down.arguments)
    launch("experts", out, as_rows(x), ids, shares, local_ids, *weights, activation_code(activation))
    return out


def reference_mix_experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    gate_up: Weight,
    down: Weight,
    activation: Activation = "silu",
    local_ids: Tensor | None = None,
) -> Tensor:
    if local_ids is not None:
        ids = local_ids[ids]
    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert in range(len(down.values)):
        tokens, choices = torch.where(ids == expert)
        inner = reference_gated_activation(reference_linear(x[tokens], one_expert(gate_up, expert)), activation)
        out.index_add_(0, tokens, reference_linear(inner, one_expert(down, expert)) * shares[tokens, choices, None])
    return out.to(x.dtype)


def one_expert(stack: Weight, expert: int) -> Weight:
    scale, input_scale = (None if t is None else t[expert] for t in (stack.scale, stack.input_scale))
    return replace(stack, values=stack.values[expert], scale=scale, input_scale=input_scale)
