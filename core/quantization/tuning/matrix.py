"""Tune one fused matrix, and keep the result only if it beats rounding to nearest on all held-out text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.quantization.grid import through_fp8
from kiln.core.quantization.groups import Group
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Activations, token_weights
from kiln.core.quantization.tuning.hessians import input_hessian, second_moment
from kiln.core.quantization.tuning.rounding import round_weight
from kiln.core.quantization.tuning.settings import Budget
from kiln.core.quantization.tuning.smoothing import InputScaling, dynamic_scaling, static_scaling


@dataclass(frozen=True)
class Matrix:
    """A fused weight, with the scales that rounding to nearest would use."""

    weight: Tensor  # float32 [N, K]
    weight_scale: Tensor  # [1] or [N, 1]
    input_scale: float | None


@dataclass(frozen=True)
class TuningData:
    """The activations that a matrix is tuned on and validated on."""

    fit: Activations
    held_out: dict[str, Activations]
    outputs: Tensor | None = None  # the Hessian over the outputs, as `round_weight` takes it
    prior: Tensor | None = None  # for the Hessian over the inputs


@dataclass(frozen=True)
class SmoothingLimits:
    """What bounds the smoothing scales of an input, where they can be folded into what makes it."""

    ranges: Tensor  # [K]: each channel's largest value on any text
    floors: Tensor  # [K]: the least that they may be
    nearest: Callable[[Tensor], Tensor] = lambda smoothing: smoothing  # those that its storage type can express


@dataclass(frozen=True)
class Tuned:
    values: Tensor  # [N, K], on the FP8 grid
    weight_scale: Tensor
    scaling: InputScaling
    error_ratios: dict[str, float]  # by held-out text: the squared error of the outputs, over that of nearest

    @property
    def wins(self) -> bool:
        return bool(self.error_ratios) and all(ratio < 1 for ratio in self.error_ratios.values())


def group_scales(group: Group, tensors: Mapping[str, Tensor]) -> tuple[Tensor, float | None]:
    """The fused matrix's weight scale and input scale, from a bundle's tensors."""
    parts = [tensors[f"{member}.weight_scale"] for member in group.members]
    input_scale = tensors.get(f"{group.members[0]}.input_scale")
    return torch.cat(parts) if parts[0].ndim == 2 else parts[0], None if input_scale is None else float(input_scale)


def tune_matrix(
    matrix: Matrix, data: TuningData, limits: SmoothingLimits | None, scheme: Scheme, budget: Budget
) -> Tuned:
    weight, limit, outputs = matrix.weight, scheme.device.fp8_max, data.outputs
    cost = (weight * _weighed(weight, outputs)).sum(0)  # [K]: of a squared error in each input channel

    def activation_errors(scaling: InputScaling) -> dict[str, float]:
        return {
            name: _activation_error(activations, scaling, cost, limit) for name, activations in data.held_out.items()
        }

    scaling = InputScaling(torch.ones_like(cost), matrix.input_scale)
    before = after = activation_errors(scaling)
    weight_scale = matrix.weight_scale
    if limits:
        proposal = _propose_scaling(matrix, data.fit, limits, cost, scheme)
        proposed = activation_errors(proposal)
        if all(proposed[name] < before[name] for name in before):
            scaling, after = proposal, proposed
            weight_scale = rescaled(weight / scaling.smoothing, weight_scale, scheme)

    inputs = input_hessian(data.fit, data.prior).mul_(scaling.smoothing).mul_(scaling.smoothing[:, None])
    values = round_weight(weight / scaling.smoothing, weight_scale, limit, inputs, outputs, budget)

    nearest_error = through_fp8(weight, matrix.weight_scale, limit).sub_(weight)
    tuned_error = (values * weight_scale).mul_(scaling.smoothing).sub_(weight)
    ratios = {}
    for name, activations in data.held_out.items():
        nearest, tuned = _weight_errors(activations, (nearest_error, tuned_error), outputs)
        ratios[name] = (after[name] + tuned + 1e-30) / (before[name] + nearest + 1e-30)
    return Tuned(values, weight_scale, scaling, ratios)


def rescaled(weight: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    """The scale for a weight that smoothing has changed. One for a whole tensor stays as long as the values fit."""
    if scheme.method.per_row:
        return scheme.method.weight_scale(weight.cpu(), scheme.device).to(weight.device)
    peak = float(weight.abs().max())
    if peak <= float(scale) * scheme.device.fp8_max:
        return scale
    # Intel's rule leaves a factor of 2 unused, which weights do not need.
    return torch.full_like(scale, scheme.method.weight_scale_from_maxabs(0.51 * peak, scheme.device))


def _propose_scaling(
    matrix: Matrix, activations: Activations, limits: SmoothingLimits, cost: Tensor, scheme: Scheme
) -> InputScaling:
    if matrix.input_scale is None:
        scaling = dynamic_scaling(activations, cost)
    else:
        # A column grows as its channel shrinks, and must not force a scale under which the other weights underflow.
        limit, typical = scheme.device.fp8_max, float(matrix.weight.square().mean().sqrt())
        roomiest = scheme.method.weight_scale_from_maxabs(typical * limit / 2, scheme.device)
        room = 0.95 * limit * max(roomiest, float(matrix.weight_scale.max()))
        floors = torch.maximum(limits.floors, matrix.weight.abs().amax(0) / room)
        scaling = static_scaling(activations, limits.ranges, cost, floors, matrix.input_scale, scheme)
    return InputScaling(limits.nearest(scaling.smoothing), scaling.scale)


def _weighed(errors: Tensor, outputs: Tensor | None) -> Tensor:
    """Multiply [N, any] by the Hessian over the outputs."""
    return errors if outputs is None else (outputs @ errors.unflatten(0, (len(outputs), -1))).flatten(0, 1)


def _weight_errors(activations: Activations, errors: Sequence[Tensor], outputs: Tensor | None) -> list[float]:
    if len(activations) > 1.5 * activations.values.shape[1]:  # then it is cheaper to sum over the tokens first
        moment = second_moment(activations)
        return [float((error @ moment).mul_(_weighed(error, outputs)).sum()) for error in errors]
    values = activations.values.float()
    values *= token_weights(values, activations.emphasis).sqrt()
    effects = (error @ values.T for error in errors)
    return [float((effect * _weighed(effect, outputs)).sum()) for effect in effects]


def _activation_error(activations: Activations, scaling: InputScaling, cost: Tensor, limit: float) -> float:
    """The cost of rounding the inputs. Channels round independently, so their squared errors add."""
    total = 0.0
    for stored, emphasis in activations.chunks():
        values = stored.float()
        total += float(
            scaling.round(values, limit).sub_(values).square_() @ cost @ token_weights(values, emphasis)[:, 0]
        )
    return total
