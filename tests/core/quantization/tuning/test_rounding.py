import pytest
import torch

from kiln.core.numerics.grid import snap, through_fp8
from kiln.core.quantization.formats.int4 import Int4
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning import rounding
from kiln.core.quantization.tuning.settings import BUDGETS
from kiln.kernels.fp8 import reference_to_fp8
from kiln.kernels.int4 import scaled
from kiln.kernels.linear import Weight, reference_linear

SCALE = torch.tensor([2.0**-4])
FP8 = Scheme("gaudi2", "maxabs_hw", "bf16").format_of("any")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(size, seed):
    mixing = normal(size, size, seed=seed) / torch.arange(1, size + 1) ** 0.7
    return mixing @ mixing.T + 0.01 * torch.eye(size)


def round_weight(weight, scale, inputs, outputs, budget):
    return rounding.round_weight(
        weight.clone()[None], scale.view(1, -1, 1), FP8, inputs.clone()[None], outputs, budget
    )[0]


def loss(error, inputs, outputs=None):
    left = error if outputs is None else torch.block_diag(*outputs) @ error
    return float((left * (error @ inputs)).sum())


def column_by_column(weight, inputs):
    """The optimal update of all later columns after each one, in float64."""
    weight, inverse = (weight / SCALE).double(), torch.linalg.inv(inputs.double())
    for column in range(weight.shape[1]):
        error = weight[:, column] - snap(weight[:, column].float(), 240)
        weight -= torch.outer(error, inverse[column] / inverse[column, column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return weight.float() * SCALE


@pytest.mark.parametrize("limit", [240.0, 448.0])
def test_the_grid_is_that_of_the_cast_for_every_bf16_value(limit):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).float()
    values = values[~values.isnan()]
    assert torch.equal(snap(values, limit), reference_to_fp8(values, 1.0, limit).float())


@pytest.mark.parametrize("scale", [None, 2.0**-4])
def test_activations_are_rounded_as_the_serving_kernels_round_them(scale):
    inputs = normal(9, 32) * 6
    identity = Weight(torch.eye(32), None, 240.0, None if scale is None else torch.tensor(scale))
    assert torch.equal(through_fp8(inputs, scale, 240.0), reference_linear(inputs, identity))


@pytest.mark.parametrize("effort", BUDGETS)
def test_blocks_do_as_well_as_going_column_by_column(effort):
    weight, inputs = normal(90, 200), correlated(200, seed=1)
    rounded = round_weight(weight, SCALE, inputs, None, BUDGETS[effort]) * SCALE
    assert loss(rounded - weight, inputs) < 1.05 * loss(column_by_column(weight, inputs) - weight, inputs)
    assert loss(rounded - weight, inputs) < 0.5 * loss(through_fp8(weight, SCALE, 240) - weight, inputs)


@pytest.mark.parametrize("scale", [SCALE, torch.exp2(torch.arange(60.0) % 3 - 6)[:, None]], ids=["tensor", "row"])
def test_rows_make_up_for_each_other_where_the_outputs_Hessian_is_known(scale):
    weight, inputs = normal(60, 70), correlated(70, seed=1)
    outputs = torch.stack([correlated(20, seed) for seed in (2, 3, 4)])
    alone, together = (round_weight(weight, scale, inputs, known, BUDGETS["standard"]) for known in (None, outputs))
    assert torch.equal(together, snap(together, 240))
    assert loss(together * scale - weight, inputs, outputs) < 0.6 * loss(alone * scale - weight, inputs, outputs)


def test_uncorrelated_inputs_leave_rounding_to_nearest():
    weight = normal(16, 48)
    rounded = round_weight(weight, SCALE, torch.diag(normal(48).exp()), None, BUDGETS["standard"])
    assert torch.equal(rounded, snap(weight / SCALE, 240))


def test_corrections_never_pass_the_limit_and_zero_rows_stay_zero():
    weight = normal(16, 48).sign() * 14.9
    weight[3] = 0
    rounded = round_weight(weight, SCALE, correlated(48, seed=1), None, BUDGETS["standard"])
    assert rounded.abs().max() == 240
    assert not rounded[3].any()


def test_a_batch_in_slabs_and_panels_is_rounded_as_each_matrix_alone(monkeypatch):
    weights, hessians = [normal(50, 200, seed=seed) for seed in (1, 2)], [correlated(200, seed) for seed in (3, 4)]
    alone = [
        round_weight(*pair[:1], SCALE, pair[1], None, BUDGETS["standard"])
        for pair in zip(weights, hessians, strict=True)
    ]
    for name, value in {"SLAB_ROWS": 16, "PANEL_BLOCKS": 2, "CHUNK": 48}.items():
        monkeypatch.setattr(rounding, name, value)
    together = rounding.round_weight(
        torch.stack(weights), SCALE.view(1, 1, 1), FP8, torch.stack(hessians), None, BUDGETS["standard"]
    )
    assert (together == torch.stack(alone)).float().mean() > 0.97  # sums in another order tip a few, and those others


@pytest.mark.parametrize("rows_too", [False, True])
def test_four_bits_stay_on_their_grid_and_lose_less_than_nearest(rows_too):
    form, weight, inputs = Int4(16), normal(32, 96, seed=3) * normal(32, 1, seed=4).exp(), correlated(96, seed=5)
    outputs = torch.stack([correlated(16, seed) for seed in (6, 7)]) if rows_too else None
    scale, _ = form.scales(["any"], weight, {})
    arguments = inputs.clone()[None], outputs, BUDGETS["standard"]
    levels = rounding.round_weight(weight.clone()[None], scale[None], form, *arguments)[0]
    assert torch.equal(levels, levels.round().clamp(-8, 7))
    errors = scaled(levels, scale) - weight, form.nearest(weight, scale) - weight
    assert loss(errors[0], inputs, outputs) < 0.7 * loss(errors[1], inputs, outputs)
