"""One matrix, on inputs that are made to show one effect each."""

import pytest
import torch

from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Activations
from kiln.core.quantization.tuning.matrix import Matrix, SmoothingLimits, Task, TuningData, tune_matrices
from kiln.core.quantization.tuning.settings import BUDGETS

WIDTH = 64


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def activations(values):
    return Activations(values.bfloat16(), torch.ones(len(values)))


def tune(fit, held_out, method="maxabs_hw", target="gaudi2", smoothing=True, weight=None):
    scheme = Scheme(target, method, "bf16")
    weight = 0.1 * normal(96, WIDTH, seed=0) if weight is None else weight
    ranges = torch.cat([fit, *held_out.values()]).abs().amax(0)
    input_scale = None if scheme.method.dynamic else scheme.method.activation_scale(float(ranges.max()), scheme.device)
    matrix = Matrix(weight, scheme.method.weight_scale(weight, scheme.device), input_scale, scheme.format_of("any"))
    data = TuningData(activations(fit), {name: activations(values) for name, values in held_out.items()})
    limits = SmoothingLimits(ranges, torch.full((WIDTH,), 2.0**-7)) if smoothing else None
    return matrix, tune_matrices([Task(matrix, data, limits)], scheme, BUDGETS["standard"])[0]


def in_subspace(basis_seed, seed):
    return normal(2000, 8, seed=seed) @ normal(8, WIDTH, seed=basis_seed)


def test_it_wins_on_text_like_what_it_saw_and_the_ratio_is_that_of_the_real_outputs():
    inputs = in_subspace(1, seed=3).bfloat16().float()
    matrix, tuned = tune(in_subspace(1, seed=2), {"own": inputs}, smoothing=False)

    def error(weight):
        outputs = tuned.scaling.round(inputs, 240) @ weight.T
        return float(((outputs - inputs @ matrix.weight.T) / inputs.norm(dim=1, keepdim=True)).square().sum())

    nearest = (matrix.weight / matrix.weight_scale).to(torch.float8_e4m3fn).float() * matrix.weight_scale
    assert tuned.wins
    assert tuned.error_ratios["own"] == pytest.approx(error(tuned.values * tuned.weight_scale) / error(nearest), 0.05)


def test_a_win_on_the_users_text_does_not_count_if_other_text_loses():
    _, tuned = tune(in_subspace(1, seed=2), {"own": in_subspace(1, seed=3), "packaged": in_subspace(4, seed=5)})
    assert tuned.error_ratios["own"] < 0.7 and tuned.error_ratios["packaged"] > 1
    assert not tuned.wins


def test_a_steady_channel_moves_to_the_top_of_an_octave():
    inputs = 0.1 * normal(4000, WIDTH, seed=1)
    inputs[:, 7] = 4.6 + 0.3 * normal(4000, seed=2)
    _, tuned = tune(inputs[:3000], {"own": inputs[3000:]})
    assert 0.8 < (4.6 * tuned.scaling.smoothing[7]).frexp().mantissa < 0.97
    assert (
        tuned.error_ratios["own"]
        < 0.9 * tune(inputs[:3000], {"own": inputs[3000:]}, smoothing=False)[1].error_ratios["own"]
    )


@pytest.mark.parametrize(("target", "limit"), [("gaudi2", 240), ("gaudi3", 448)])
def test_a_huge_channel_shrinks_so_that_the_others_do_not_underflow(target, limit):
    inputs = 0.05 * normal(4000, WIDTH, seed=1)
    inputs[::500, 7] = 3000
    matrix, tuned = tune(inputs[:3000], {"own": inputs[3000:]}, target=target)
    assert tuned.scaling.scale <= matrix.input_scale / 16
    assert (inputs * tuned.scaling.smoothing).abs().max() * 2 <= limit * tuned.scaling.scale
    assert tuned.values.abs().max() <= limit
    assert tuned.error_ratios["own"] < 0.3


def test_a_channel_shrinks_no_further_than_its_column_can_grow():
    inputs, weight = 0.05 * normal(4000, WIDTH, seed=1), 0.1 * normal(96, WIDTH, seed=0)
    inputs[:, 7] = 0
    inputs[::500, 7], weight[0, 7] = 3000, 7
    _, tuned = tune(inputs[:3000], {"own": inputs[3000:]}, weight=weight)
    assert tuned.scaling.scale == 1
    assert tuned.weight_scale == 1  # under the next, 16, the other weights would underflow


def test_with_dynamic_scales_the_costliest_channel_becomes_the_exact_one():
    inputs, weight = 0.1 * normal(4000, WIDTH, seed=1), 0.1 * normal(96, WIDTH, seed=0)
    inputs[:, :2] += torch.tensor([3.0, 2.0])
    weight[:, 1] *= 4
    _, tuned = tune(inputs[:3000], {"own": inputs[3000:]}, "maxabs_pcs_pow2", weight=weight)
    assert ((inputs * tuned.scaling.smoothing).abs().argmax(1) == 1).all()
    assert tuned.scaling.scale is None and tuned.weight_scale.shape == (96, 1)


def test_inputs_that_are_all_zero_fall_back():
    _, tuned = tune(torch.zeros(100, WIDTH), {"own": torch.zeros(10, WIDTH)})
    assert tuned.values.isfinite().all() and not tuned.wins
