import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kiln.kernels.mxfp4 import (
    Mxfp4Stack,
    dequantize_mxfp4,
    interleave_codes,
    interleave_scales,
    mix_mxfp4_experts,
    reference_mix_mxfp4_experts,
)
from kiln.kernels.routing import Routing, reference_route, route

pytestmark = pytest.mark.usefixtures("variant")


def random_stack(experts, parts, rows, depth):
    def each(arrange, low, high, columns):
        matrices = torch.randint(low, high, (experts, parts, rows, columns), dtype=torch.uint8)
        return torch.stack([torch.cat([arrange(part) for part in matrix]) for matrix in matrices])

    return Mxfp4Stack(each(interleave_codes, 0, 256, depth // 2), each(interleave_scales, 121, 125, depth // 32))


def test_the_low_half_of_a_byte_is_the_even_column_and_a_scale_is_an_exponent():
    codes = torch.tensor([[0x21, 0xF7, 0x0B] + [0] * 13], dtype=torch.uint8)
    assert dequantize_mxfp4(codes, torch.tensor([[128]], dtype=torch.uint8))[0, :6].tolist() == [1, 2, 12, -12, -3, 0]


def test_the_interleaved_order_is_the_forks_q16_and_s16():
    codes, exponents = torch.randint(256, (200, 48), dtype=torch.uint8), torch.randint(255, (200, 3), dtype=torch.uint8)
    q16, s16 = interleave_codes(codes).flatten(1), interleave_scales(exponents).view(torch.int16).flatten(1)
    assert (q16.shape, s16.shape) == ((2, 64 * 128), (2, 4 * 128))
    for n, j, group in ((0, 0, 0), (5, 47, 2), (199, 20, 1)):
        assert q16[n // 128, 128 * j + n % 128] == codes[n, j]
        assert s16[n // 128, 128 * group + n % 128] == 128 * int(exponents[n, group])
    assert q16[1, 127] == q16[0, -1] == 0 and s16[1, 127] == s16[0, -1] == 128 * 127


@pytest.mark.parametrize(
    ("dtype", "limit", "tolerance"),
    [(torch.float32, None, 1e-5), (torch.bfloat16, None, 2e-3), (torch.bfloat16, 240, 1e-2)],
)
@settings(max_examples=12)
@given(tokens=st.integers(0, 30), hidden=st.integers(1, 9), inner=st.integers(1, 6), top_k=st.integers(1, 3))
def test_experts_match_the_reference(dtype, limit, tolerance, tokens, hidden, inner, top_k):
    stacks = random_stack(4, 2, 32 * inner, 32 * hidden), random_stack(4, 1, 32 * hidden, 32 * inner)
    x = torch.randn(tokens, 32 * hidden).to(dtype)
    shares, ids = route(torch.randn(tokens, 4), Routing(top_k))
    arguments = (*stacks, 1.5, limit)  # a clamp that most rows reach
    actual, expected = (
        mix_mxfp4_experts(x, ids, shares, *arguments),
        reference_mix_mxfp4_experts(x, ids, shares, *arguments),
    )
    assert (actual.float() - expected.float()).norm() <= tolerance * expected.float().norm()
    assert torch.equal(mix_mxfp4_experts(x[-1:], ids[-1:], shares[-1:], *arguments), actual[-1:])


@pytest.mark.parametrize(
    ("hidden", "expert", "down_depth", "complaint"),
    [(128, 2, 128, "out of range"), (160, 0, 128, "does not fit"), (128, 0, 256, "do not fit together")],
)
def test_what_does_not_fit_is_refused(hidden, expert, down_depth, complaint):
    stacks = random_stack(2, 2, 128, 128), random_stack(2, 1, 128, down_depth)
    with pytest.raises(ValueError, match=complaint):
        mix_mxfp4_experts(torch.ones(1, hidden), torch.tensor([[expert]]).int(), torch.ones(1, 1), *stacks, 10)


def test_the_router_gives_the_published_example():
    routing = Routing(4, "sqrtsoftplus", bias=torch.tensor([0.0, 0, 1, 0, 0, -1]), factor=1.5)
    shares, ids = route(torch.tensor([[0.0, 1, -1, 2, 0, 3]]), routing)
    assert ids.tolist() == [[2, 3, 1, 0]]  # experts 0 and 4 tie
    assert shares[0].tolist() == pytest.approx([0.2101, 0.5474, 0.4301, 0.3125], abs=1e-4)


@pytest.mark.parametrize("by_table", [False, True])
def test_the_top_six_match_the_reference(by_table):
    table = torch.randint(384, (50, 6)).int() if by_table else None
    routing = Routing(6, "sqrtsoftplus", bias=torch.randn(384), factor=1.5, table=table)
    logits, tokens = torch.randn(33, 384) * 10, torch.randint(50, (33,))
    logits[0, :2] = torch.tensor([200, -200])  # past what exp can hold
    torch.testing.assert_close(route(logits, routing, tokens), reference_route(logits, routing, tokens))


@pytest.mark.parametrize(("entry", "tokens"), [(4, [0]), (-1, [0]), (0, [1]), (0, None)])
def test_a_table_is_checked(entry, tokens):
    routing = Routing(1, "sqrtsoftplus", table=torch.tensor([[entry]]).int())
    with pytest.raises(ValueError, match=r"out of range|outside|go together"):
        route(torch.zeros(1, 4), routing, tokens and torch.tensor(tokens))
