from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.kernels.attention import AttentionSettings, Batch, Rounding
from kiln.kernels.latent import Pooled, latent_attention, reference_latent_attention
from kiln.kernels.linear import Weight, pack, reference_linear, stacked_linear

pytestmark = pytest.mark.usefixtures("variant")

PAGE, PAGES = 8, 20  # for each request


def step(table, spans):
    """`spans` holds each request's first and last new position, half open."""
    slots = [int(table[r, p // PAGE]) * PAGE + p % PAGE for r, span in enumerate(spans) for p in range(*span)]
    starts = [0, *accumulate(stop - start for start, stop in spans)]
    lengths = torch.tensor([stop for _, stop in spans]).int()
    return Batch(torch.tensor(slots, dtype=torch.int64), table, torch.tensor(starts).int(), lengths)


@pytest.mark.parametrize("kind", ["float32", "bf16", "fp8", "pooled"])
@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, PAGE * PAGES), min_size=1, max_size=3),
    heads=st.sampled_from([1, 3, 18]),
    width=st.integers(5, 70),
    window=st.none() | st.integers(1, 20),
    sinks=st.booleans(),
)
def test_two_steps_match_the_reference(kind, lengths, heads, width, window, sinks):
    dtype = torch.bfloat16 if kind in ("bf16", "fp8") else torch.float32
    rounding = Rounding(240, 2**-6, 2**-5, 2**-5, width % 2) if kind == "fp8" else None
    options = AttentionSettings(width**-0.5, window, sinks=torch.randn(heads) if sinks else None, rounding=rounding)
    table = torch.randperm(len(lengths) * PAGES).view(-1, PAGES).int()
    # Blocks lie apart, as they do when several layers share a page.
    cache = torch.empty(table.numel(), 2, PAGE, width, dtype=torch.uint8 if rounding else dtype)[:, 1]
    summaries = torch.randn(table.numel(), 2, width)
    q, latent = ([torch.randn(n, *shape, width).to(dtype) for n in lengths] for shape in ([heads], []))
    chosen = [torch.rand(n, 2 * PAGES).argsort()[:, :5].int() - 2 for n in lengths]

    for spans in ([(0, n // 2) for n in lengths], [(n // 2, n) for n in lengths]):
        new_q, new_latent, new_chosen = (
            torch.cat([part[start:stop] for part, (start, stop) in zip(parts, spans, strict=True)])
            for parts in (q, latent, chosen)
        )
        pooled = Pooled(summaries, table, new_chosen) if kind == "pooled" else None
        actual = latent_attention(new_q, new_latent, cache, step(table, spans), options, width - 2, pooled)
    expected = []
    for r, n in enumerate(lengths):
        extra = (summaries[table[r]].flatten(0, 1), chosen[r][n // 2 :]) if kind == "pooled" else ()
        expected.append(reference_latent_attention(q[r][n // 2 :], latent[r], options, width - 2, *extra))
    if rounding:  # the order of a sum can flip one rounding, and so a head's last bits
        assert (actual != torch.cat(expected)).float().mean() < 0.02
    else:
        torch.testing.assert_close(actual, torch.cat(expected))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"slots": torch.tensor([PAGE])}, "slot is outside"),
        ({"block_table": torch.tensor([[1]]).int()}, "block is outside"),
        ({"lengths": torch.tensor([PAGE + 1]).int()}, "longer than its block table"),
        ({"lengths": torch.tensor([0]).int()}, "more new tokens"),
        ({"query_starts": torch.tensor([0, 2]).int()}, "must run from 0"),
        ({}, "longer than its block table"),  # the chosen row
    ],
)
def test_an_index_outside_its_cache_is_refused(change, complaint):
    cache, batch = torch.zeros(1, PAGE, 4), step(torch.tensor([[0]]).int(), [(0, 1)])
    pooled = Pooled(cache, batch.block_table, torch.tensor([[0 if change else PAGE]]).int())
    with pytest.raises(ValueError, match=complaint):
        latent_attention(
            torch.ones(1, 1, 4), torch.ones(1, 4), cache, batch._replace(**change), AttentionSettings(1), 4, pooled
        )


@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_each_group_goes_through_its_own_matrix(tokens):
    x, values = torch.randn(tokens, 3, 50), torch.randn(3, 40, 50).bfloat16()
    expected = torch.stack([reference_linear(x[:, group], Weight(values[group])) for group in range(3)], dim=1)
    torch.testing.assert_close(stacked_linear(x, pack(Weight(values))), expected)
