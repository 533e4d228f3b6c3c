import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from hypothesis import given
from hypothesis import strategies as st

from kiln.kernels import registry
from kiln.kernels.experts import mix_experts, reference_mix_experts
from kiln.kernels.int4 import from_words, to_words
from kiln.kernels.linear import Weight, linear, pack, reference_linear
from kiln.kernels.routing import Routing, route

pytestmark = pytest.mark.usefixtures("variant")


def random_weight(*shape, groups):
    scale = torch.randn(*shape[:-1], groups) * 0.3 * shape[-1] ** -0.5
    return Weight(to_words(torch.randint(-8, 8, shape)), scale.bfloat16())


@given(rows=st.integers(1, 9), words=st.integers(1, 9))
def test_words_are_those_of_compressed_tensors(rows, words):
    levels = torch.randint(-8, 8, (rows, 8 * words), dtype=torch.int8)
    assert torch.equal(to_words(levels.float()), pack_to_int32(levels, 4))
    assert torch.equal(from_words(pack_to_int32(levels, 4)), levels)


@given(
    tokens=st.integers(0, 40),
    outputs=st.integers(1, 200),
    group=st.sampled_from([8, 24, 64, 128, 192]),
    groups=st.integers(1, 5),
    biased=st.booleans(),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_odd_shapes_match_the_reference(tokens, outputs, group, groups, biased, dtype):
    weight = random_weight(outputs, group * groups, groups=groups)
    x = torch.full((tokens, group * groups + 5), torch.nan, dtype=dtype)[:, 2:-3].normal_()
    bias = torch.randn(outputs).bfloat16() if biased else None
    expected = reference_linear(x, weight, bias, torch.float32)
    torch.testing.assert_close(linear(x, pack(weight), bias, torch.float32), expected, rtol=1e-5, atol=1e-4)


def test_a_token_does_not_depend_on_its_batch_or_the_threads():
    packed, x = pack(random_weight(1000, 320, groups=5)), torch.randn(531, 320).bfloat16()
    whole = linear(x, packed, dtype=torch.float32)
    registry.native().set_threads(1)
    parts = [linear(part, packed, dtype=torch.float32) for part in x.split([1, 2, 3, 5, 16, 504])]
    registry.native().set_threads(3)
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("tokens", [1, 7, 60])
def test_experts_match_the_reference(tokens):
    gate_up, down = random_weight(5, 96, 64, groups=2), random_weight(5, 64, 48, groups=3)
    x = torch.randn(tokens, 64).bfloat16()
    shares, ids = route(torch.randn(tokens, 5), Routing(2))
    expected = reference_mix_experts(x, ids, shares, gate_up, down).float()
    assert (mix_experts(x, ids, shares, pack(gate_up), pack(down)).float() - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("scale", "complaint"),
    [(None, "BF16 scales"), (torch.full((4, 1), torch.nan), "not finite"), (torch.ones(4, 3), "whole words")],
)
def test_scales_that_do_not_fit_are_refused(scale, complaint):
    weight = Weight(torch.zeros(4, 4, dtype=torch.int32), None if scale is None else scale.bfloat16())
    with pytest.raises(ValueError, match=complaint):
        linear(torch.ones(1, 32), pack(weight))
