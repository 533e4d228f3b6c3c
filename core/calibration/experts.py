"""A layer's experts, read from the checkpoint one by one, standing in for transformers' own module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from kiln.core.models.layers import Experts

Pair = tuple[Tensor, Tensor]  # of an expert's first product, and of its down projection
BF16_ROWS = 32


class RoutedExperts(nn.Module):
    def __init__(self, weights: list[Pair], activation: Callable[[Tensor], Tensor], biases: Pair | None = None) -> None:
        """`weights` keep their stored type and are cast for each use. `activation` takes the whole first product."""
        super().__init__()
        self.weights, self.activation, self.biases = weights, activation, biases
        self.observe: Callable[[int, Tensor], None] | None = None  # expert, its down projection's input
        self.round_inner: Callable[[int, Tensor], Tensor] | None = None  # the same, and gives it as FP8 leaves it

    def forward(self, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Mix each token's chosen experts. hidden: [tokens, hidden]; chosen and shares: [tokens, top k]."""
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().cpu().bincount(minlength=len(self.weights)).tolist()
        tokens_of = (order // chosen.shape[1]).split(counts)
        shares_of = shares.flatten()[order].to(hidden.dtype).split(counts)
        output = torch.zeros_like(hidden)
        for expert, (gate_up, down) in enumerate(self.weights):
            if not counts[expert]:
                continue
            first = _product(hidden.index_select(0, tokens_of[expert]), gate_up)
            inner = self.activation(first + self.biases[0][expert] if self.biases else first)
            if self.observe:
                self.observe(expert, inner)
            if self.round_inner:
                inner = self.round_inner(expert, inner)
            mixed = _product(inner * shares_of[expert][:, None], down)
            if self.biases:
                mixed = mixed + shares_of[expert][:, None] * self.biases[1][expert]
            output.index_add_(0, tokens_of[expert], mixed)
        return output


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    """On a CPU, torch builds a BF16 kernel for each new shape, so the rows are padded to one of a few."""
    spare = -len(rows) % BF16_ROWS if rows.is_cpu and rows.dtype == torch.bfloat16 else 0
    return linear(pad(rows, (0, 0, 0, spare)) if spare else rows, weight.to(rows.dtype))[: len(rows)]


def replace_experts(layer: nn.Module, experts: Experts, weights: list[Pair], biases: Pair | None) -> None:
    own: Any = layer.get_submodule(experts.module)
    if len(experts.first_rows) == 1:
        activation = own.act_fn
    else:
        activation = getattr(own, "_apply_gate", None) or partial(_gated, own.act_fn)
    layer.set_submodule(experts.module, RoutedExperts(weights, activation, biases))
    block: Any = layer.get_submodule(experts.module.rpartition(".")[0])
    if forward := SPARSE_FORWARDS.get(type(block).__name__):
        block.forward = partial(forward, block)


def _gated(activation: Callable[[Tensor], Tensor], first: Tensor) -> Tensor:
    gate, up = first.chunk(2, dim=-1)
    return activation(gate) * up


def _weighted_at_the_input(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    hidden = hidden.flatten(0, -2)
    scores, logits = block.router(hidden)
    output = block.shared_expert(hidden)
    for shares, chosen in zip(*(part.split(1, dim=1) for part in scores.topk(block.top_k)), strict=True):
        output = output + block.experts(hidden * shares, chosen, torch.ones_like(shares))
    return output, logits


# For blocks whose own code gives every token to every expert.
SPARSE_FORWARDS = {"Llama4TextMoe": _weighted_at_the_input}
