"""The sampling that vLLM's CPU runner expects from its compiled extension, and a faster way to its logprobs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kiln.kernels.logprobs import score_tokens, top_tokens

MOST_NATIVE_LOGPROBS = 64  # the kernel keeps its leaders by insertion


def gumbel_sample_cpu(
    logits: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    *_: bool,
) -> Tensor:
    """Sample a token for each row. The noise depends on seed and position alone, so it repeats in any batch."""
    sampled = top_tokens(logits, 1).view(-1)
    temperature = temperatures.numpy()[rows.numpy()]
    for index in np.flatnonzero(temperature).tolist():
        generator = np.random.default_rng([int(seeds[rows[index]]) % 2**64, int(positions[index])])
        scores = logits[index].float().numpy() / (temperature[index] if apply_temperature else 1)
        sampled[index] = int((scores - np.log(generator.standard_exponential(len(scores)))).argmax())
    return sampled


def keep_top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None, **_: bool) -> Tensor:
    """Mask all but the top k and top p, in place. vLLM's own sort takes as long as a small model's step."""
    if top_k is None and top_p is None:
        return logits
    logits, vocabulary = logits.float(), logits.shape[1]
    for index, row in enumerate(logits.numpy()):
        k, p = vocabulary if top_k is None else int(top_k[index]), 1.0 if top_p is None else float(top_p[index])
        if k >= vocabulary and p >= 1:
            continue
        ranked = np.sort(row)[::-1]
        count = int(np.count_nonzero(row >= ranked[min(k, vocabulary) - 1]))  # as in vLLM, ties with the k-th stay
        if p < 1:
            mass = np.exp(ranked[:count] - ranked[0]).cumsum(dtype=np.float64)
            count = min(count, int(np.searchsorted(mass, p * mass[-1])) + 1)
        lowest = ranked[count - 1]
        surplus_ties = np.flatnonzero(row == lowest)[count - np.count_nonzero(row > lowest) :]
        row[row < lowest] = row[surplus_ties] = -np.inf
    return logits


def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    allowed_counts: Tensor,
    allowed_ids: Tensor,
    bias_counts: Tensor,
    bias_ids: Tensor,
    biases: Tensor,
    min_lengths: Tensor,
    stop_counts: Tensor,
    may_stop_early: Tensor,
    stop_ids: Tensor,
    _: bool,
) -> None:
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=True):
        if count := int(allowed_counts[row]):
            allowed = allowed_ids[row, :count]
            kept = scores[allowed]
            scores.fill_(-torch.inf)[allowed] = kept
        if count := int(bias_counts[row]):
            scores[bias_ids[row, :count]] += biases[row, :count]
        if (count := int(stop_counts[row])) and position + 1 < min_lengths[row]:
            stops = stop_ids[row, :count]
            kept = scores[stops]
            scores[stops] = -torch.inf
            if may_stop_early[row] and scores.max() == -torch.inf:  # a grammar has left nothing else
                scores[stops] = kept


def with_native_scores(general: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps vLLM's compute_topk_scores, which makes several float32 copies of [tokens, vocabulary]."""
    from vllm.v1.outputs import LogprobsTensors

    def compute(logits: Tensor, count: int, chosen: Tensor, starts: Any = None, **options: Any) -> Any:
        if starts is not None or options.get("max_per_req_token_ids") or options.get("logits_mode"):
            return general(logits, count, chosen, starts, **options)
        top = top_tokens(logits, count) if count <= MOST_NATIVE_LOGPROBS else logits.topk(count).indices
        ids = torch.cat([chosen.long()[:, None], top], dim=1)
        return LogprobsTensors(ids, *score_tokens(logits, ids))

    return compute


OPERATORS = (gumbel_sample_cpu, apply_logit_bias_cpu)
