"""Choosing each token's experts. On equal keys the lower id wins, which torch.topk does not promise."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from kiln.kernels.launch import as_rows, launch

Scoring = Literal["softmax", "sigmoid", "sqrtsoftplus"]
SCORINGS: dict[str, Callable[[Tensor], Tensor]] = {  # in the native order
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sqrtsoftplus": lambda logits: softplus(logits).sqrt(),
}


@dataclass(frozen=True)
class Routing:
    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True  # the chosen scores are divided by their sum
    bias: Tensor | None = None  # float32 [E], added to the scores for the choice only
    groups: int = 1  # equal runs of experts, ranked by their best key, or with a bias by the sum of their best two
    top_groups: int = 1  # experts come from this many of them
    factor: float = 1.0
    table: Tensor | None = None  # int32 [vocabulary, top_k]: each token's experts, which the scores then only weigh

    def __post_init__(self) -> None:
        if self.scoring not in SCORINGS:
            raise ValueError(f"scoring must be one of {', '.join(SCORINGS)}, not {self.scoring!r}")


def route(logits: Tensor, routing: Routing, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """BF16 or float32 logits [T, E] -> float32 shares and int32 ids, both [T, top_k], best first.

    A table is read at the int64 `tokens` [T], and keeps its order.
    """
    shares = torch.empty(logits.shape[0], routing.top_k, dtype=torch.float32)
    ids = torch.empty(shares.shape, dtype=torch.int32)
    scoring, lookup = list(SCORINGS).index(routing.scoring), (routing.table, None if routing.table is None else tokens)
    options = (*lookup, scoring, routing.renormalize, routing.groups, routing.top_groups, routing.factor)
    launch("route", shares, ids, as_rows(logits), routing.bias, *options)
    return shares, ids


def reference_route(logits: Tensor, routing: Routing, tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
    scores = SCORINGS[routing.scoring](logits.float())
    keys = (scores if routing.bias is None else scores + routing.bias).unflatten(1, (routing.groups, -1))
    group_keys = keys.sort(descending=True).values[..., : 1 if routing.bias is None else 2].sum(dim=-1)
    losers = group_keys.argsort(descending=True, stable=True)[:, routing.top_groups :]
    keys = keys.scatter(1, losers[..., None].expand(-1, -1, keys.shape[2]), -torch.inf).flatten(1)
    ids = keys.argsort(descending=True, stable=True)[:, : routing.top_k]
    if routing.table is not None:
        ids = routing.table[tokens].long()
    shares = scores.gather(1, ids)
    if routing.renormalize:
        shares = shares / (shares.sum(dim=-1, keepdim=True) + 1e-20)
    return shares * routing.factor, ids.int()
