"""What holds for every input: the fast and the plain forms agree, and scales leave room."""

import math

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from kiln.core.numerics.bfloat16 import BF16_MAX, round_to_bf16
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.numerics.scale_rules import SCALE_FLOOR, WEIGHT_BACKOFF, scale_for, scale_product
from kiln.core.numerics.tensor_scales import row_scales, search_row_scales, search_tensor_scale

devices = st.sampled_from(list(DEVICES.values()))
magnitudes = st.floats(0, BF16_MAX) | st.floats(-30, 20).map(lambda exponent: 2.0**exponent)
EVERY_BF16_MAGNITUDE = torch.arange(0x7F80, dtype=torch.int16).view(torch.bfloat16)


@st.composite
def weights(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    values = torch.randn(draw(st.integers(1, 5)), draw(st.integers(1, 40)), generator=generator)
    return (values ** draw(st.sampled_from([1, 5])) * 2.0 ** draw(st.integers(-14, 10))).bfloat16()


def rounding_error(weight, scale, device):
    codes = (weight.double() / scale).clamp(-device.fp8_max, device.fp8_max).to(torch.float8_e4m3fn)
    return (weight.double() - codes.double() * scale).bfloat16()


@given(st.floats(allow_nan=False) | st.floats(width=32, allow_nan=False))
@example(1 + 2**-8)  # ties go to the even neighbour
@example(1 + 3 * 2**-8)
@example(float.fromhex("0x1.ffp127"))
def test_bf16_rounding_equals_torch(value):
    assert round_to_bf16(value) == torch.tensor(value, dtype=torch.float32).bfloat16().item()


def test_row_scales_equal_the_scalar_rule_for_every_bf16_value():
    for device in DEVICES.values():
        expected = [scale_for(maxabs, "pow2", WEIGHT_BACKOFF, device) for maxabs in EVERY_BF16_MAGNITUDE.tolist()]
        assert row_scales(-EVERY_BF16_MAGNITUDE[:, None], device).flatten().tolist() == expected


@given(magnitudes, magnitudes, devices)
def test_scales_are_bf16_positive_and_never_fall(first, second, device):
    for method in SCALE_METHODS.values():
        low, high = (method.activation_scale(maxabs, device) for maxabs in sorted((first, second)))
        assert SCALE_FLOOR <= low <= high == round_to_bf16(high) < math.inf
        assert SCALE_FLOOR <= scale_product(low, high) <= 1 / SCALE_FLOOR


@given(magnitudes, devices)
def test_what_was_measured_is_not_clipped(maxabs, device):
    for name in ("maxabs_pow2", "maxabs_arbitrary"):
        assert maxabs <= SCALE_METHODS[name].weight_scale_from_maxabs(maxabs, device) * device.fp8_max
    aligned = SCALE_METHODS["maxabs_hw"].activation_scale(maxabs, device)
    assert aligned in device.aligned_scales
    assert (maxabs <= aligned * device.fp8_max) == (maxabs <= device.aligned_limit)


@given(weights(), devices)
def test_the_histogram_search_equals_trying_each_scale(weight, device):
    candidates = [2.0**exponent for exponent in range(-10, 10)]
    errors = [rounding_error(weight, scale, device).double().norm().bfloat16().item() for scale in candidates]
    best = [scale for scale, error in zip(candidates, errors, strict=True) if error == min(errors)]
    assert search_tensor_scale(weight, candidates, device) == best[-1]


@given(weights(), devices)
def test_the_row_search_equals_trying_each_scale(weight, device):
    for row, found in zip(weight, search_row_scales(weight, device).flatten().tolist(), strict=True):
        start = scale_for(row.abs().max().item(), "pow2", WEIGHT_BACKOFF, device)
        candidates = [start * 2.0**exponent for exponent in range(-3, 5)]
        assert found == min(candidates, key=lambda scale: rounding_error(row, scale, device).square().sum().item())


def test_searches_see_all_of_a_weight_that_spans_chunks():
    device = DEVICES["gaudi3"]
    weight = torch.full((3, 1 << 19), 0.5, dtype=torch.bfloat16)
    weight[-1] = 448.0
    assert search_tensor_scale(weight, device.aligned_scales[::-1], device) == 1.0
    assert search_row_scales(weight, device).flatten().tolist() == [2**-9, 2**-9, 1.0]
