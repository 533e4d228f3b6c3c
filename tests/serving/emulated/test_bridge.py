"""The bridge's operators against plain formulas, with no plugin."""

import sys

import pytest
import torch

from kiln.serving.emulated.bridge import card, fused, operators


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_under_its_own_name_it_imitates_nothing():
    assert not hasattr(torch.ops.hpu, "fp8_gemm_v2") and "kiln.serving.emulated.bridge.surface" not in sys.modules


def test_a_gaudi_2_saturates_at_240_and_reads_nothing_above():
    codes, _ = operators.cast_to_fp8_v2(torch.tensor([0.3, -1000.0, 100.0]), 2.0, False, False, card.FP8)
    assert operators.cast_from_fp8(codes, 0.5, torch.float32).tolist() == [0.3125, -120.0, 96.0]
    assert card.decode(torch.tensor([256.0]).to(card.FP8)).isnan().all()


def test_every_code_in_range_reads_as_torch_reads_it():
    codes = torch.arange(256, dtype=torch.uint8).view(card.FP8)
    expected = codes.float().where(codes.float().abs() <= 240, torch.nan)
    torch.testing.assert_close(card.decode(codes), expected, rtol=0, atol=0, equal_nan=True)


def test_blocks_join_into_one_softmax():
    scores, requests = torch.randn(5, 3, 8) * 3, torch.tensor([0, 1, 0, -1, 0])  # [blocks, heads, tokens]
    largest = scores.amax(-1, keepdim=True)
    weights = (scores - largest).exp()
    joined = weights * operators.block_softmax_adjustment(largest, weights.sum(-1, True), requests, 2, (5, 3, 1))
    for blocks in ([0, 2, 4], [1]):
        torch.testing.assert_close(torch.cat([*joined[blocks]], -1), torch.cat([*scores[blocks]], -1).softmax(-1))


def test_the_shares_of_two_ranks_experts_add_up():
    x, first, second = torch.randn(6, 8), torch.randn(4, 10, 8), torch.randn(4, 8, 5)
    shares, chosen = torch.randn(6, 4).softmax(-1).topk(2)
    gate, up = torch.einsum("th,tkih->tki", x, first[chosen]).chunk(2, -1)
    expected = torch.einsum("tki,tkhi,tk->th", torch.nn.functional.silu(gate) * up, second[chosen], shares)
    halves = [
        operators.mixture_of_experts(
            x, chosen, shares, first[at : at + 2], second[at : at + 2], True, "silu", at, at + 1
        )
        for at in (0, 2)
    ]
    torch.testing.assert_close(halves[0].float() + halves[1], expected, rtol=0.02, atol=0.1)


def test_a_sink_takes_its_share_of_the_softmax_and_has_no_value():
    (q, k, v), sinks = torch.randn(3, 1, 2, 5, 8), torch.tensor([1.0, -2.0])
    weights = (q @ k.mT * 0.5).exp().tril()
    expected = weights @ v / (weights.sum(-1, keepdim=True) + sinks.exp()[:, None, None])
    found = fused.FusedSDPA.apply(q, k, v, causal=True, scale=0.5, sinks=sinks)
    torch.testing.assert_close(found.float(), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: fused.FusedSDPA.apply(x, x, x, dropout=0.1),
        lambda x: fused.FusedSDPA.apply(x[:, :, :2], x, x, causal=True),
        lambda x: operators.cast_to_fp8_v2(x, 1.0, True, False, card.FP8),
        lambda x: operators.fp8_gemm_v2(x, False, x, True, None, torch.bfloat16),
        lambda x: operators.mixture_of_experts(x, x, x, [x], [x], True, "relu2", 0, 0),
    ],
)
def test_what_it_lacks_is_an_error_and_no_guess(call):
    with pytest.raises(NotImplementedError, match="Kiln's CPU bridge lacks"):
        call(torch.randn(1, 2, 4, 8))
