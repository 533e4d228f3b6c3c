"""The bookkeeping that vLLM's CPU runner expects from its compiled extension.

Names and arguments are vLLM's. A request has a fixed row in the runner's state; `rows` maps the batch onto those.
Loops are in Python because batches are small, and an indexed NumPy call costs as much as a dozen iterations.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def _requests(rows: Tensor, query_starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's row, and where its tokens start and end in the batch."""
    starts = query_starts.tolist()
    return zip(rows.tolist(), starts, starts[1:], strict=False)


def gather_block_table_cpu(table: Tensor, output: Tensor, rows: Tensor, block_counts: Tensor, padded: int) -> None:
    source, gathered, counts = table.numpy(), output.numpy(), block_counts.numpy()
    for index, row in enumerate(rows.tolist()):
        gathered[index, : counts[row]] = source[row, : counts[row]]


def compute_slot_mapping_cpu(
    table: Tensor,
    slots: Tensor,
    rows: Tensor,
    query_starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    no_slot: int,
) -> None:
    starts = query_starts.numpy()[: rows.shape[0] + 1]
    places = positions.numpy()[: starts[-1]]
    blocks = table.numpy()[rows.numpy().repeat(starts[1:] - starts[:-1]), places // block_size]
    slots.numpy()[: starts[-1]] = blocks.astype("int64") * block_size + places % block_size if enabled else no_slot


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    next_tokens: Tensor,  # only speculative decoding reads these
    rows: Tensor,
    query_starts: Tensor,
    all_tokens: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    inputs, tokens, lengths, done = input_ids.numpy(), all_tokens.numpy(), prefill_lengths.numpy(), computed.numpy()
    for row, start, end in _requests(rows, query_starts):
        if done[row] < lengths[row]:
            inputs[start:end] = tokens[row, done[row] : done[row] + end - start]


def prepare_pos_seq_lens_cpu(
    rows: Tensor, query_starts: Tensor, computed: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    places, totals, done = positions.numpy(), lengths.numpy(), computed.tolist()
    for index, (row, start, end) in enumerate(_requests(rows, query_starts)):
        totals[index] = done[row] + end - start
        places[start:end] = range(done[row], done[row] + end - start)


def prepare_mrope_positions_cpu(
    positions: Tensor,  # [axes, tokens]
    prompt_positions: Tensor,  # [rows * axes, longest]
    offsets: Tensor,  # of each request's positions after its prompt, in which an image takes fewer than its tokens
    rows: Tensor,
    query_starts: Tensor,
    prefill_lengths: Tensor,
    computed: Tensor,
) -> None:
    places, prompts, done, axes = positions.numpy(), prompt_positions.numpy(), computed.tolist(), len(positions)
    for row, start, end in _requests(rows, query_starts):
        if done[row] < prefill_lengths[row]:
            places[:, start:end] = prompts[row * axes : (row + 1) * axes, done[row] : done[row] + end - start]
        else:
            places[:, start:end] = range(first := done[row] + int(offsets[row]), first + end - start)


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    prefill_lengths: Tensor,
    *_drafts: object,  # this runner refuses speculative decoding
) -> Tensor:
    """Feeds each decoding request its last token. Returns the tokens whose logits are wanted."""
    inputs, last, totals, prefills = input_ids.numpy(), last_sampled.numpy(), lengths.tolist(), prefill_lengths.tolist()
    for index, (row, _, end) in enumerate(_requests(rows, query_starts)):
        if totals[index] > prefills[row]:
            inputs[end - 1] = last[row, 0]
    return torch.from_numpy(query_starts.numpy()[1 : rows.shape[0] + 1].astype("int64") - 1)


def post_update_cpu(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: None,  # the CPU sampler counts for its penalties itself
    sampled: Tensor,
    sampled_counts: Tensor,
    rejected_counts: Tensor,
    query_starts: Tensor | None,  # None on a pipeline stage that has already counted these tokens
    all_tokens: Tensor,
    total_lengths: Tensor,
) -> None:
    done, last, tokens, totals = computed.numpy(), last_sampled.numpy(), all_tokens.numpy(), total_lengths.numpy()
    for row, (token,), count in zip(rows.tolist(), sampled.tolist(), sampled_counts.tolist(), strict=True):
        if row >= 0 and count:
            last[row, 0] = token
            if totals[row] < tokens.shape[1]:
                tokens[row, totals[row]] = token
            totals[row] += 1
    if query_starts is not None:
        for row, start, end in _requests(rows, query_starts):
            done[row] += end - start


def get_prompt_logprobs_token_ids_cpu(
    count: int, query_starts: Tensor, rows: Tensor, computed: Tensor, all_tokens: Tensor
) -> Tensor:
    """The token that follows each one in the batch."""
    targets, done = torch.zeros(count, dtype=torch.int64), computed.tolist()
    for row, start, end in _requests(rows, query_starts):
        known = all_tokens[row, done[row] + 1 : done[row] + 1 + end - start]
        targets[start : start + len(known)] = known
    return targets


OPERATORS = (
    gather_block_table_cpu,
    compute_slot_mapping_cpu,
    prepare_prefill_inputs_cpu,
    prepare_pos_seq_lens_cpu,
    prepare_mrope_positions_cpu,
    combine_sampled_and_draft_tokens_cpu,
    post_update_cpu,
    get_prompt_logprobs_token_ids_cpu,
)
