"""The indexer: a small attention that only scores the summaries, so that each token attends to its best few."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from kiln.serving.cpu.deepseek.pooling import Pooler, Summaries
from kiln.serving.cpu.deepseek.rotary import Rotary
from kiln.serving.cpu.deepseek.state import Rows, Step
from kiln.serving.cpu.deepseek.weights import Weights

TOKENS_AT_ONCE = 64  # bounds the scores to [64, heads, summaries]


class Indexer:
    def __init__(self, weights: Weights, layer: int, rotary: Rotary, shared_keys: Rows | None) -> None:
        """`shared_keys` are an earlier layer's. Without them, V4 pools its own, and V4.1 projects summaries."""
        config, prefix = weights.config, f"layers.{layer}.attn.indexer"
        self._config, self._layer, self._rotary, self._gather = config, layer, rotary, weights.place.all_gather
        self._ratio, width = config.roles[layer].ratio, config.index_head_dim
        self._queries, self._head_weights = weights.matrix(f"{prefix}.wq_b"), weights.matrix(f"{prefix}.weights_proj")
        self.keys = shared_keys or Rows(f"{prefix}.keys", width, weights.dtype, self._ratio, is_recent=False)
        self.state = [] if shared_keys else [self.keys]
        self._pooler = None if config.is_v41 else Pooler(weights, f"{prefix}.compressor", self._ratio, width)
        if self._pooler:
            self.state += self._pooler.state
        elif not shared_keys:
            self._key_matrix, self._key_norm = weights.matrix(f"{prefix}.wk"), weights.norm(f"{prefix}.k_norm")

    def store_keys(self, x: Tensor, summaries: Summaries, step: Step) -> None:
        keys = self._pooler(x, step).values if self._pooler else self._key_norm(self._key_matrix(summaries.values))
        self.keys.write(step, summaries.requests, summaries.rows, self._rotary(keys, summaries.positions))

    def choose(self, x: Tensor, low_rank_query: Tensor, step: Step) -> Tensor:
        """Each token's summaries, int32 [T, index_topk], rising after any -1. On equal scores the earlier one wins."""
        # Every rank scores all heads, so that all choose alike whatever their number.
        queries = self._gather(self._queries(low_rank_query)).unflatten(1, (-1, self._config.index_head_dim))
        queries, head_weights = (
            self._rotary(queries, step.positions).float(),
            self._gather(self._head_weights(x)).float(),
        )
        chosen = torch.full((len(x), self._config.index_topk), -1, dtype=torch.int32)
        for request, tokens in _runs(step):
            ready = (step.positions[tokens, None] + 1) // self._ratio
            if not (rows := torch.arange(int(ready[-1]))).numel():
                continue
            # The model's two constant factors are left out: they change no order.
            scores = (queries[tokens] @ self.keys.read(step, request, rows).float().T).relu_()
            scores = scores.mul_(head_weights[tokens, :, None]).sum(1).masked_fill_(rows >= ready, -torch.inf)
            scores = self._narrow(scores, ready, step.candidates, tokens.start)
            best, order = (part[:, : chosen.shape[1]] for part in scores.sort(descending=True, stable=True))
            chosen[tokens, : order.shape[1]] = order.masked_fill(best == -torch.inf, -1).sort().values.int()
        return chosen

    def _narrow(self, scores: Tensor, ready: Tensor, candidates: dict[int, Tensor], run: int) -> Tensor:
        """V4.1: one layer keeps its best blocks of summaries and the newest, and later layers choose within those."""
        source, size = self._config.candidate_source_layer_id, self._config.candidate_block_size
        if self._layer == source:
            by_block = pad(scores, (0, -scores.shape[1] % size), value=-torch.inf).unflatten(1, (-1, size)).amax(2)
            by_block.scatter_(1, (ready - 1).clamp(min=0) // size, torch.inf)
            kept = by_block.argsort(descending=True, stable=True)[:, : self._config.candidate_topk_blocks]
            candidates[run] = torch.zeros_like(by_block, dtype=torch.bool).scatter_(1, kept, True)
        elif 0 <= source < self._layer:
            return scores.masked_fill(~candidates[run].repeat_interleave(size, dim=1)[:, : scores.shape[1]], -torch.inf)
        return scores


def _runs(step: Step) -> Iterator[tuple[int, slice]]:
    for request, (start, stop) in enumerate(pairwise(step.starts)):
        for first in range(start, stop, TOKENS_AT_ONCE):
            yield request, slice(first, min(first + TOKENS_AT_ONCE, stop))
