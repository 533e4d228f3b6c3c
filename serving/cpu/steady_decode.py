"""Decode steps in which nothing changes but each request's position.

The weights have just flushed every cache, so the runner's few dozen small torch calls take longer than a layer does.
Here the last step's buffers are advanced in place, with NumPy views made once, and its recording runs again.
"""

from typing import Any

import numpy as np
from torch import Tensor
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch

from kiln.kernels.replay import Recording
from kiln.serving.cpu.settings import BLOCK_SIZE


class SteadyDecode:
    def __init__(self, runner: Any, step: SchedulerOutput, batch: InputBatch, forward: Recording[Tensor]) -> None:
        """`step` has just run as `batch`, with one token for each request and no prompt left."""
        self.batch, self.forward = batch, forward
        self.greedy = _only_needs_the_best_token(runner, batch)
        self._requests = step.scheduled_cached_reqs.req_ids
        self._computed = step.scheduled_cached_reqs.num_computed_tokens
        self._rows, states = batch.idx_mapping_np, runner.req_states
        self._inputs = batch.input_ids.numpy()
        slots = runner.block_tables.slot_mappings.numpy()[:, : batch.num_tokens]
        self._counters = (batch.positions.numpy(), batch.seq_lens.numpy(), slots)
        self._last_tokens, self._all_tokens = states.last_sampled_tokens.numpy()[:, 0], states.all_token_ids.numpy()
        self._total_lengths, self._computed_by_row = states.total_len.numpy(), states.num_computed_tokens_np

    def continues_with(self, step: SchedulerOutput) -> bool:
        """Whether the step has the same requests, each one token further and still within its block."""
        known = step.scheduled_cached_reqs
        return (
            known.req_ids == self._requests
            and step.total_num_scheduled_tokens == len(self._requests)
            and known.num_computed_tokens == [count + 1 for count in self._computed]
            and all(count % BLOCK_SIZE for count in known.num_computed_tokens)
            and not any(blocks and any(blocks) for blocks in known.new_block_ids)
            and not (step.scheduled_new_reqs or step.finished_req_ids or step.preempted_req_ids)
            and not (step.new_block_ids_to_zero or step.kv_cache_block_copies)
        )

    def advance(self, step: SchedulerOutput) -> Tensor:
        """The hidden states of the next step."""
        self._computed = step.scheduled_cached_reqs.num_computed_tokens
        self._inputs[:] = self._last_tokens[self._rows]
        for counter in self._counters:
            counter += 1
        return self.forward.replay()

    def accept(self, tokens: np.ndarray) -> None:
        """What the runner's `postprocess_sampled` does, for one token per request."""
        rows = self._rows
        self._last_tokens[rows] = self._all_tokens[rows, self._total_lengths[rows]] = tokens
        self._total_lengths[rows] += 1
        self._computed_by_row[rows] += 1


def _only_needs_the_best_token(runner: Any, batch: InputBatch) -> bool:
    sampler, rows = runner.sampler, batch.idx_mapping_np
    return not (
        sampler.sampling_states.temperature_np[rows].any()
        or sampler.needs_logits_processing[rows].any()
        or sampler.get_logprobs_dims(rows)
        or sampler.compute_nans
        or sampler.return_sampling_mask
        or sampler.trace_replay_state
        or runner.masked_token_ids is not None
        or runner.vllm_config.watermark_config
    )
