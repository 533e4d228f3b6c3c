import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kiln.kernels import registry
from kiln.kernels.fp8 import FP8
from kiln.kernels.launch import launch
from kiln.kernels.linear import Weight, linear, pack, reference_linear
from kiln.kernels.split_product import MAX_TOKENS, SplitProduct

pytestmark = pytest.mark.usefixtures("variant")
SCHEMES = ["bf16", "tensor", "row", "block"]


def random_weight(scheme, outputs, depth, limit=240.0, static=True):
    if scheme == "bf16":
        return Weight(torch.randn(outputs, depth).bfloat16())
    shape = {"tensor": (1, 1), "row": (outputs, 1), "block": (-(-outputs // 128), -(-depth // 128))}[scheme]
    input_scale = torch.tensor([0.007]) if static else None  # small enough to saturate some inputs
    return Weight((torch.randn(outputs, depth) * 30).to(FP8), torch.rand(shape) * 0.03 + 0.01, limit, input_scale)


def assert_float32_close(actual, expected, depth):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5 * depth**0.5)


@pytest.mark.parametrize("scheme", SCHEMES)
@given(
    tokens=st.integers(0, 40),
    outputs=st.integers(1, 200),
    depth=st.integers(1, 400),
    limit=st.sampled_from([240.0, 448.0]),
    static=st.booleans(),
    biased=st.booleans(),
    dtype=st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_odd_shapes_match_the_reference(scheme, tokens, outputs, depth, limit, static, biased, dtype):
    weight = random_weight(scheme, outputs, depth, limit, static)
    x = torch.full((tokens, depth + 5), torch.nan, dtype=dtype)[:, 2:-3].normal_()
    bias = torch.randn(outputs).bfloat16() if biased else None
    expected = reference_linear(x, weight, bias, torch.float32)
    assert_float32_close(linear(x, pack(weight), bias, torch.float32), expected, depth)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_token_does_not_depend_on_its_batch_or_the_threads(scheme):
    weight, x = random_weight(scheme, 1000, 300, static=False), torch.randn(531, 300).bfloat16()
    packed = pack(weight)
    whole = linear(x, packed, dtype=torch.float32)
    assert_float32_close(whole, reference_linear(x, weight, dtype=torch.float32), 300)
    assert torch.equal(linear(x, packed), whole.bfloat16())
    registry.native().set_threads(1)
    parts = [linear(part, packed, dtype=torch.float32) for part in x.split([1, 2, 3, 5, 16, 504])]
    registry.native().set_threads(3)
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("tokens", [1, 2, 3, 4, 20])
@pytest.mark.parametrize("limit", [None, 448.0])
@pytest.mark.parametrize("subnormals_are_zero", [False, True])
def test_every_fp8_code_widens_exactly(tokens, limit, subnormals_are_zero):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8).view(FP8)
    values = torch.stack([codes, codes.view(torch.uint8).roll(1).view(FP8)], dim=1)
    weight = pack(Weight(values, torch.ones(1, 1), limit, torch.ones(1)))
    torch.set_flush_denormal(subnormals_are_zero)
    try:
        for x in torch.tensor([[448, 0], [0, 2**-9]]):
            assert torch.equal(linear(x.repeat(tokens, 1), weight)[-1], values.float() @ x)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("static", [True, False])
def test_nan_reaches_its_own_token_only(static):
    x = torch.randn(3, 50)
    x[1, 7] = torch.nan
    out = linear(x, pack(random_weight("row", 9, 50, static=static)))
    assert out.isnan().sum(dim=1).tolist() == [0, 9, 0]


def test_nothing_is_written_around_the_output():
    frame = torch.full((7, 41), 5.0)
    launch("linear", frame[1:-1, 2:-2], torch.zeros(5, 9), *pack(random_weight("row", 37, 9)).arguments, None)
    assert (frame == 0).sum() == 5 * 37 and (frame[1:-1, 2:-2] == 0).all()


def test_packing_in_place_takes_no_memory_and_keeps_the_rows():
    values = torch.randn(96, 17).bfloat16()
    original, ids = values.clone(), torch.tensor([95, 0, 33])
    pack(Weight(values))
    assert torch.equal(values, original)
    packed = pack(Weight(values), in_place=True)
    assert packed.panels.data_ptr() == values.data_ptr()
    assert torch.equal(packed.rows(ids), original[ids])


@pytest.mark.parametrize(
    ("weight", "complaint"),
    [
        (Weight(torch.ones(4, 4)), "FP8, BF16 or packed"),
        (Weight(torch.full((4, 4), torch.nan).to(FP8)), "is NaN"),
        (Weight(torch.ones(4, 4).to(FP8), torch.ones(3, 1)), "does not fit"),
        (Weight(torch.ones(4, 4).to(FP8), torch.full((1, 1), torch.inf)), "not finite"),
        (Weight(torch.ones(4, 4).to(FP8), torch.ones(1, 1), 240, torch.zeros(1)), "not positive"),
    ],
)
def test_a_bad_weight_is_refused(weight, complaint):
    with pytest.raises(ValueError, match=complaint):
        pack(weight)


def test_the_split_product_is_close_to_float32():
    weight, x = torch.randn(70, 4096), torch.randn(5, 4096).bfloat16()
    exact = x.double() @ weight.double().T
    assert (SplitProduct(weight)(x) - exact).norm() / exact.norm() < 1e-5  # the high half alone gives 2e-3


@pytest.mark.parametrize("x", [torch.ones(2, 64), torch.ones(MAX_TOKENS + 1, 64, dtype=torch.bfloat16)])
def test_the_split_product_falls_back(x):
    weight = torch.randn(8, 64)
    assert torch.equal(SplitProduct(weight)(x), x.float() @ weight.T)


def test_the_split_product_reloads_in_place():
    product, fresh, x = SplitProduct(torch.randn(8, 64)), torch.randn(8, 64), torch.randn(2, 64).bfloat16()
    product(x)
    addresses = product.halves.panels.data_ptr(), product.weight.data_ptr()
    product.reload(fresh)
    assert (product.halves.panels.data_ptr(), product.weight.data_ptr()) == addresses
    assert torch.equal(product(x), SplitProduct(fresh)(x))
    with pytest.raises(ValueError, match="cannot be"):
        product.reload(torch.randn(9, 64))
