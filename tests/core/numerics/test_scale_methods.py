"""The 13 methods on cases that can be checked by hand."""

from typing import get_args

import pytest
import torch

from kiln.core.choices import ScaleMethodName
from kiln.core.errors import KilnError
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.numerics.scale_rules import SCALE_FLOOR
from kiln.core.numerics.tensor_scales import row_scales

GAUDI2, GAUDI3 = DEVICES["gaudi2"], DEVICES["gaudi3"]
# 40 is 1/3 of 120 and 1/5.6 of 224, the halves of the two ranges that weights may fill.
WEIGHT = torch.tensor([[-40.0, 1.0], [0.25, 3.0]])


def weight_scales(name, weight, device):
    return SCALE_METHODS[name].weight_scale(torch.as_tensor(weight), device).flatten().tolist()


def test_every_choice_has_a_method():
    assert set(SCALE_METHODS) == set(get_args(ScaleMethodName))


@pytest.mark.parametrize(
    ("name", "on_gaudi2", "on_gaudi3"),
    [
        ("unit_scale", 1.0, 1.0),
        ("hw_aligned_single_scale", 16.0, 128.0),
        ("maxabs_arbitrary", 0.267578125, 0.142578125),  # 16 / 60 and 16 / 112, in BF16
        ("maxabs_pow2", 0.5, 0.25),
        ("maxabs_pow2_opt_weight", 0.5, 0.25),
        ("act_maxabs_pow2_weights_pcs_maxabs_pow2", 0.5, 0.25),
        ("act_maxabs_pow2_weights_pcs_opt_pow2", 0.5, 0.25),
        ("maxabs_hw", 1.0, 0.25),
        ("maxabs_hw_opt_weight", 1.0, 0.25),
        ("act_maxabs_hw_weights_pcs_maxabs_pow2", 1.0, 0.25),
        ("act_maxabs_hw_weights_pcs_opt_pow2", 1.0, 0.25),
    ],
)
def test_activation_scale_of_sixteen(name, on_gaudi2, on_gaudi3):
    assert [SCALE_METHODS[name].activation_scale(16.0, device) for device in (GAUDI2, GAUDI3)] == [on_gaudi2, on_gaudi3]


@pytest.mark.parametrize(
    ("name", "on_gaudi2", "on_gaudi3"),
    [
        ("unit_scale", [1.0], [1.0]),
        ("hw_aligned_single_scale", [16.0], [128.0]),
        ("maxabs_arbitrary", [0.333984375], [0.177734375]),
        ("maxabs_pow2", [0.5], [0.25]),
        ("maxabs_hw", [1.0], [0.25]),
        ("act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw", [1.0], [0.25]),
        ("act_maxabs_hw_weights_pcs_maxabs_pow2", [2**-1, 2**-5], [2**-2, 2**-6]),
        ("act_maxabs_pow2_weights_pcs_maxabs_pow2", [2**-1, 2**-5], [2**-2, 2**-6]),
        ("maxabs_pcs_pow2", [2**-1, 2**-5], [2**-2, 2**-6]),
        # E4M3 holds WEIGHT exactly under many scales. These take the smallest of them,
        ("maxabs_hw_opt_weight", [1.0], [2**-3]),
        ("act_maxabs_hw_weights_pcs_opt_pow2", [2**-2, 2**-6], [2**-3, 2**-7]),
        ("act_maxabs_pow2_weights_pcs_opt_pow2", [2**-2, 2**-6], [2**-3, 2**-7]),
        # and this one the largest: 0.25 is 128 times the smallest subnormal.
        ("maxabs_pow2_opt_weight", [128.0], [128.0]),
    ],
)
def test_weight_scales(name, on_gaudi2, on_gaudi3):
    assert [weight_scales(name, WEIGHT, device) for device in (GAUDI2, GAUDI3)] == [on_gaudi2, on_gaudi3]


def test_shapes_broadcast_against_the_weight():
    for method in SCALE_METHODS.values():
        scales = method.weight_scale(WEIGHT.bfloat16(), GAUDI3)
        assert (scales.shape, scales.dtype) == ((2, 1) if method.per_row else (1,), torch.float32)


def test_each_row_gets_a_power_of_two():
    tokens = torch.tensor([[[1.0, -300.0], [3.0, 0.5], [0.0, 0.0]]])
    assert row_scales(tokens, GAUDI3).tolist() == [[[2.0], [2**-6], [SCALE_FLOOR]]]


@pytest.mark.parametrize(
    ("device", "maxabs", "scale"),
    [(GAUDI2, 1e-9, 2**-8), (GAUDI2, 1e9, 16.0), (GAUDI3, 1e-30, 2**-55), (GAUDI3, 1e9, 128.0)],
)
def test_aligned_scales_end_where_the_card_does(device, maxabs, scale):
    assert SCALE_METHODS["maxabs_hw"].activation_scale(maxabs, device) == scale


def test_the_reciprocal_is_rounded_before_it_multiplies():
    # 60 / 60 is 1, but BF16's 1/60 is 0.2% too large; 60.25 times that rounds to the next value above 1.
    method = SCALE_METHODS["maxabs_arbitrary"]
    assert method.activation_scale(60.0, GAUDI2) == 1.0
    assert method.activation_scale(60.25, GAUDI2) == 1 + 2**-7
    assert method.activation_scale(1.0, GAUDI2) == 137 * 2**-13


def test_the_logarithm_is_rounded_before_its_ceiling():
    # Just above 2^-10 in exact arithmetic, but BF16 cannot tell -9.98 from -10.
    assert SCALE_METHODS["maxabs_pow2"].activation_scale(113.5 * 2**-10, GAUDI3) == 2**-10
    assert SCALE_METHODS["maxabs_pow2"].activation_scale(113.5, GAUDI3) == 2.0


@pytest.mark.parametrize("device", DEVICES.values(), ids=DEVICES)
@pytest.mark.parametrize("name", SCALE_METHODS)
def test_zeros_get_a_scale_that_can_be_inverted(name, device):
    scales = [SCALE_METHODS[name].activation_scale(0.0, device), *weight_scales(name, torch.zeros(2, 3), device)]
    assert torch.tensor(scales, dtype=torch.bfloat16).reciprocal().isfinite().all()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 3.4e38])
@pytest.mark.parametrize("name", SCALE_METHODS)
def test_overflow_is_an_error(name, value):
    with pytest.raises(KilnError, match="overflow"):
        SCALE_METHODS[name].activation_scale(value, GAUDI3)
    with pytest.raises(KilnError, match="NaN or infinity"):
        weight_scales(name, [[1.0, value]], GAUDI3)
