"""A layer's experts, read from the checkpoint one by one, standing in for transformers' own module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class RoutedExperts(nn.Module):
    def __init__(self, weights: list[tuple[Tensor, Tensor]], activation: Callable[[Tensor], Tensor]) -> None:
        """`weights` holds gate over up, and down. They keep their stored type and are cast for each use."""
        super().__init__()
        self.weights = weights
        self.activation = activation
        self.observe: Callable[[int, Tensor], None] | None = None  # expert, its down projection's input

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
            gate, up = linear(hidden.index_select(0, tokens_of[expert]), gate_up.to(hidden.dtype)).chunk(2, dim=-1)
            inner = self.activation(gate).mul_(up)
            if self.observe:
                self.observe(expert, inner)
            inner *= shares_of[expert][:, None]
            output.index_add_(0, tokens_of[expert], linear(inner, down.to(hidden.dtype)))
        return output
