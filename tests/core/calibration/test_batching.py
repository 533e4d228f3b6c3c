from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kiln.core.calibration.batching import by_opening, differing_first, pack, shared_starts
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.data.images import Pictured
from kiln.core.models.checkpoint import Checkpoint
from support.bundles import measure_samples, random_samples

SYSTEM, OTHER, *ENDS = random_samples((100, 40, 30, 70, 1, 12))
CHATS = [
    SYSTEM + ENDS[0],
    OTHER + ENDS[1],
    SYSTEM[:50] + ENDS[3][1:],
    SYSTEM + ENDS[1][1:],
    OTHER + ENDS[3][1:],
    SYSTEM,
]


def test_samples_that_bring_new_tokens_come_first_and_images_keep_their_places():
    samples = [[1, 2], [1, 2, 3], Pictured([9, 9], "", [], 2), [2, 3], [7, 8]]
    assert differing_first(samples) == [1, 4, 2, 0, 3]


@given(st.lists(st.lists(st.integers(0, 20), min_size=1, max_size=8), max_size=12))
def test_the_order_is_the_greedy_one(samples):
    seen, left = set(), set(range(len(samples)))
    for at in differing_first(samples):
        assert len(set(samples[at]) - seen) == max(len(set(samples[other]) - seen) for other in left)
        seen |= set(samples[at])
        left.remove(at)
    assert not left


@given(st.lists(st.tuples(st.sampled_from([0, 40, 100]), st.integers(1, 90)), max_size=30), st.sampled_from([0, 128]))
def test_batches_keep_the_order_and_their_limit(shapes, most):
    samples = [SYSTEM[:start] + [1000 + number] * end for number, (start, end) in enumerate(shapes)]
    batches = list(pack(samples, most, 8))
    assert [sample for batch in batches for sample in batch] == samples
    for batch in (batch for batch in batches if len(batch) > 1):
        shared = shared_starts(batch)
        assert most and len(batch) <= 8
        assert sum(map(len, batch)) - sum(shared) <= (190 + 4 * max(shared) if any(shared) else most)


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "deepseek_v3"])
@torch.no_grad()
def test_a_shared_start_is_computed_once_and_changes_nothing(tiny_source, family):
    model, chats = LayerwiseModel(Checkpoint(tiny_source(family)), torch.device("cpu")), by_opening(CHATS)

    def states(shared):
        batch, hidden = model.embed(chats, shared)
        for index in range(2):
            hidden = model.run_layer(model.load_layer(index), index, batch, hidden)
        return hidden[0]

    shared = shared_starts(chats)
    assert shared == (0, 50, 100, 99, 0, 40)
    starts = accumulate(map(len, chats), initial=0)
    rows = [
        row for at, skip, chat in zip(starts, shared, chats, strict=False) for row in range(at + skip, at + len(chat))
    ]
    torch.testing.assert_close(states(shared), states(())[rows], rtol=1e-4, atol=1e-4)


def test_measuring_shares_starts_and_finds_the_same_ranges(tiny_source):
    checkpoint = Checkpoint(tiny_source("mixtral"))
    together, apart = (measure_samples(checkpoint, CHATS, batch_size=size) for size in (32, 1))
    torch.testing.assert_close(together.maxima, apart.maxima, rtol=1e-4, atol=1e-5)
    assert [int(one.counts["model.layers.0.block_sparse_moe.experts/tokens"].sum()) for one in (apart, together)] == [
        2 * apart.tokens,
        2 * (apart.tokens - 289),
    ]
