import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kiln.kernels.attention import AttentionSettings, Batch, Rounding, paged_attention, reference_attention
from kiln.kernels.fp8 import FP8

pytestmark = pytest.mark.usefixtures("variant")


class Requests:
    """Random sequences on shuffled blocks of a cache that starts out full of NaN."""

    def __init__(self, lengths, settings, kv_heads=2, group=3, head_size=16, block_size=32):
        self.settings, self.block_size = settings, block_size
        heads = [kv_heads * group, kv_heads, kv_heads]
        self.heads, self.qkv = heads, [torch.randn(length, sum(heads), head_size).bfloat16() for length in lengths]
        self.table = torch.randperm(len(lengths) * -(-max(lengths) // block_size)).int().view(len(lengths), -1)
        shape = (self.table.numel(), kv_heads, block_size, 2 * head_size)
        self.cache = torch.full(shape, torch.nan).to(FP8 if settings.rounding else torch.bfloat16)

    def step(self, starts, ends, **overrides):
        spans = list(zip(starts, ends, strict=True))
        slots = (self.table[:, :, None] * self.block_size + torch.arange(self.block_size)).flatten(1)
        batch = Batch(
            torch.cat([row[start:end] for row, (start, end) in zip(slots, spans, strict=True)]),
            self.table,
            torch.tensor([0, *itertools.accumulate(end - start for start, end in spans)], dtype=torch.int32),
            torch.tensor(ends, dtype=torch.int32),
        )
        q, k, v = torch.cat([x[start:end] for x, (start, end) in zip(self.qkv, spans, strict=True)]).split(
            self.heads, 1
        )
        out = torch.empty(q.shape, dtype=q.dtype)
        paged_attention(out, q, k, v, self.cache, batch._replace(**overrides), self.settings)
        return out.split([end - start for start, end in spans])


@pytest.mark.parametrize("rounding", [None, Rounding(240, 0.011, 0.0625, 0.008, True), Rounding(448, 1.0, 0.005, 2.0)])
@given(
    lengths=st.lists(st.integers(2, 300), min_size=1, max_size=3),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 5),
    head_size=st.sampled_from([5, 16, 64, 80, 160]),
    block_size=st.sampled_from([32, 96]),
    window=st.none() | st.integers(1, 200),
    soft_cap=st.none() | st.just(2.0),
    sinks=st.booleans(),
)
def test_prefill_chunked_prefill_and_decode_match_the_reference(
    rounding, lengths, kv_heads, group, head_size, block_size, window, soft_cap, sinks
):
    sinks = torch.randn(kv_heads * group) * 3 if sinks else None
    settings = AttentionSettings(2 * head_size**-0.5, window, soft_cap, sinks, rounding)
    requests = Requests(lengths, settings, kv_heads, group, head_size, block_size)
    cuts = [[0] * len(lengths), [n // 3 for n in lengths], [n - 1 for n in lengths], lengths]
    steps = [requests.step(starts, ends) for starts, ends in itertools.pairwise(cuts)]
    for request, qkv in enumerate(requests.qkv):
        q, k, v = qkv.float().split(requests.heads, dim=1)
        for starts, ends, step in zip(cuts, cuts[1:], steps, strict=False):
            start, end = starts[request], ends[request]
            expected = reference_attention(q[start:end], k[:end], v[:end], settings)
            if rounding and end - start == 1:  # the order of a sum can flip one rounding, and so a head's last bits
                assert (step[request] != expected.bfloat16()).float().mean() < 0.1
            else:
                torch.testing.assert_close(step[request].float(), expected, rtol=2**-8, atol=2e-5)


def test_a_prompts_own_tokens_are_not_rounded():
    plain = Requests([70], AttentionSettings(0.25))
    rounded = Requests([70], AttentionSettings(0.25, rounding=Rounding(240, 1e-4, 1e-4, 1e-4)))
    rounded.qkv = plain.qkv
    assert torch.equal(rounded.step([0], [60])[0], plain.step([0], [60])[0])
    assert rounded.step([60], [70])[0].abs().mean() < 0.7 * plain.step([60], [70])[0].abs().mean()


def test_a_rounded_denominator_saturates():
    """Equal scores over 600 tokens sum to 600, which Gaudi 2's FP8 holds as 240."""
    for rounds_sums, expected in ((False, 1), (True, 2.5)):
        requests = Requests([600], AttentionSettings(0.25, rounding=Rounding(240, 1, 1, 1, rounds_sums)))
        requests.qkv[0][:, :8], requests.qkv[0][:, 8:] = 0, 1
        requests.step([0], [599])
        assert requests.step([599], [600])[0].float().mean().item() == pytest.approx(expected, rel=0.07)


@pytest.mark.parametrize("window", [None, 150])
def test_how_a_prompt_is_split_changes_nothing(window):
    requests = Requests([333], AttentionSettings(0.25, window))
    (whole,) = requests.step([0], [333])
    parts = [requests.step([start], [end])[0] for start, end in itertools.pairwise([0, 7, 200, 332, 333])]
    assert torch.equal(torch.cat(parts), whole)


def test_blocks_behind_the_window_are_not_read():
    requests = Requests([100], AttentionSettings(0.25, window=10))
    (whole,) = requests.step([0], [100])
    requests.table[0, :2] = -1
    assert torch.equal(requests.step([99], [100])[0], whole[99:])


def test_a_negative_slot_stores_nothing():
    requests = Requests([2], AttentionSettings(0.25))
    requests.step([0], [2], slots=torch.tensor([-1, -1]))
    assert requests.cache.isnan().all()


@pytest.mark.parametrize(
    ("field", "value", "complaint"),
    [
        ("slots", [0, 1, 2, 64], "slot is outside"),
        ("slots", [0, 1, 2], "slots has shape"),
        ("block_table", [[0], [2]], "block is outside"),
        ("block_table", [[0], [-1]], "block is outside"),
        ("block_table", [[0]], "block_table has shape"),
        ("query_starts", [0, 2, 5], "from 0 to the number"),
        ("query_starts", [0, 9, 4], "must not decrease"),
        ("query_starts", [0, -1, 4], "must not decrease"),
        ("lengths", [1, 2], "does not fit"),
        ("lengths", [2, 33], "does not fit"),
    ],
)
def test_a_bad_index_raises_before_anything_is_written(field, value, complaint):
    requests = Requests([2, 2], AttentionSettings(0.25))
    bad = torch.tensor(value, dtype=torch.int64 if field == "slots" else torch.int32)
    with pytest.raises(ValueError, match=complaint):
        requests.step([0, 0], [2, 2], **{field: bad})
    assert requests.cache.isnan().all()


def test_a_cache_of_the_wrong_kind_is_refused():
    with pytest.raises(ValueError, match="multiple of 32"):
        Requests([2], AttentionSettings(0.25), block_size=16).step([0], [2])
    requests = Requests([2], AttentionSettings(0.25))
    requests.cache = requests.cache.to(FP8)
    with pytest.raises(ValueError, match="needs scales"):
        requests.step([0], [2])
