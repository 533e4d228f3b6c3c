"""From logits [T, vocabulary], BF16 or float32, to the few numbers a client asks for, with no large temporary."""

import torch
from torch import Tensor

from kiln.kernels.launch import as_rows, launch


def top_tokens(logits: Tensor, count: int) -> Tensor:
    """The int64 ids [T, count] of the largest logits, best first. The lower id wins a tie, and NaN comes last."""
    ids = torch.empty(logits.shape[0], count, dtype=torch.int64)
    launch("top_tokens", ids, as_rows(logits))
    return ids


def reference_top_tokens(logits: Tensor, count: int) -> Tensor:
    return logits.masked_fill(logits.isnan(), -torch.inf).argsort(descending=True, stable=True)[:, :count]


def score_tokens(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 log-probabilities of int64 `ids` [T, n], and per row how many logits are at least its first id's."""
    logprobs, ranks = torch.empty(ids.shape, dtype=torch.float32), torch.empty(ids.shape[0], dtype=torch.int64)
    launch("score_tokens", logprobs, ranks, as_rows(logits), ids)
    return logprobs, ranks


def reference_score_tokens(logits: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return logits.float().log_softmax(dim=-1).gather(1, ids), (logits >= logits.gather(1, ids[:, :1])).sum(dim=-1)
