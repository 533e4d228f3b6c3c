"""Tune one fused matrix, and keep the result only if it beats rounding to nearest on all held-out text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.quantization.grid import through_fp8
from kiln.core.quantization.groups import Group
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Seen, token_weights
from kiln.core.quantization.tuning.hessians import input_curvature, second_moment
from kiln.core.quantization.tuning.rounding import round_weight
from kiln.core.quantization.tuning.settings import Budget
from kiln.core.quantization.tuning.smoothing import InputForm, dynamic_form, static_form


@dataclass(frozen=True)
class Matrix:
    """As rounding to nearest would find it."""

    weight: Tensor  # float32 [N, K]
    weight_scale: Tensor  # [1] or [N, 1]
    input_scale: float | None


@dataclass(frozen=True)
class Evidence:
    fit: Seen
    held_out: dict[str, Seen]
    outputs: Tensor | None = None  # the curvature over the outputs, as `round_weight` takes it
    prior: Tensor | None = None  # for the curvature over the inputs


@dataclass(frozen=True)
class Producer:
    """What makes the matrix's input, if factors can be folded into it."""

    ranges: Tensor  # [K]: each channel's largest value on any text
    floors: Tensor  # [K]: the least factors that it can take
    nearest: Callable[[Tensor], Tensor] = lambda factors: factors  # those that its storage type can express


@dataclass(frozen=True)
class Tuned:
    values: Tensor  # [N, K], on the FP8 grid
    weight_scale: Tensor
    form: InputForm
    error_ratios: dict[str, float]  # by held-out text: the squared error of the outputs, over that of nearest

    @property
    def wins(self) -> bool:
        return bool(self.error_ratios) and all(ratio < 1 for ratio in self.error_ratios.values())


def group_scales(group: Group, tensors: Mapping[str, Tensor]) -> tuple[Tensor, float | None]:
    """The fused matrix's weight scale and input scale, from a bundle's tensors."""
    parts = [tensors[f"{member}.weight_scale"] for member in group.members]
    input_scale = tensors.get(f"{group.members[0]}.input_scale")
    return torch.cat(parts) if parts[0].ndim == 2 else parts[0], None if input_scale is None else float(input_scale)


def tune_matrix(matrix: Matrix, evidence: Evidence, producer: Producer | None, scheme: Scheme, budget: Budget) -> Tuned:
    weight, limit, outputs = matrix.weight, scheme.device.fp8_max, evidence.outputs
    cost = (weight * _weighed(weight, outputs)).sum(0)  # [K]: of a squared error in each input channel

    def activation_errors(form: InputForm) -> dict[str, float]:
        return {name: _activation_error(seen, form, cost, limit) for name, seen in evidence.held_out.items()}

    form = InputForm(torch.ones_like(cost), matrix.input_scale)
    before = after = activation_errors(form)
    weight_scale = matrix.weight_scale
    if producer:
        proposal = _propose_form(matrix, evidence.fit, producer, cost, scheme)
        proposed = activation_errors(proposal)
        if all(proposed[name] < before[name] for name in before):
            form, after = proposal, proposed
            weight_scale = rescaled(weight / form.factors, weight_scale, scheme)

    inputs = input_curvature(evidence.fit, evidence.prior).mul_(form.factors).mul_(form.factors[:, None])
    values = round_weight(weight / form.factors, weight_scale, limit, inputs, outputs, budget)

    nearest_error = through_fp8(weight, matrix.weight_scale, limit).sub_(weight)
    tuned_error = (values * weight_scale).mul_(form.factors).sub_(weight)
    ratios = {}
    for name, seen in evidence.held_out.items():
        nearest, tuned = _weight_errors(seen, (nearest_error, tuned_error), outputs)
        ratios[name] = (after[name] + tuned + 1e-30) / (before[name] + nearest + 1e-30)
    return Tuned(values, weight_scale, form, ratios)


def rescaled(weight: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    """The scale for a weight that factors have changed. One for a whole tensor stays as long as the values fit."""
    if scheme.method.per_row:
        return scheme.method.weight_scale(weight.cpu(), scheme.device).to(weight.device)
    peak = float(weight.abs().max())
    if peak <= float(scale) * scheme.device.fp8_max:
        return scale
    # Intel's rule leaves a factor of 2 unused, which weights do not need.
    return torch.full_like(scale, scheme.method.weight_scale_from_maxabs(0.51 * peak, scheme.device))


def _propose_form(matrix: Matrix, seen: Seen, producer: Producer, cost: Tensor, scheme: Scheme) -> InputForm:
    if matrix.input_scale is None:
        form = dynamic_form(seen, cost)
    else:
        # A column grows as its channel shrinks, and must not force a scale under which the other weights underflow.
        limit, typical = scheme.device.fp8_max, float(matrix.weight.square().mean().sqrt())
        roomiest = scheme.method.weight_scale_from_maxabs(typical * limit / 2, scheme.device)
        room = 0.95 * limit * max(roomiest, float(matrix.weight_scale.max()))
        floors = torch.maximum(producer.floors, matrix.weight.abs().amax(0) / room)
        form = static_form(seen, producer.ranges, cost, floors, matrix.input_scale, scheme)
    return InputForm(producer.nearest(form.factors), form.scale)


def _weighed(errors: Tensor, outputs: Tensor | None) -> Tensor:
    """G times [N, any]."""
    return errors if outputs is None else (outputs @ errors.unflatten(0, (len(outputs), -1))).flatten(0, 1)


def _weight_errors(seen: Seen, errors: Sequence[Tensor], outputs: Tensor | None) -> list[float]:
    if len(seen) > 1.5 * seen.values.shape[1]:  # then it is cheaper to sum over the tokens first
        moment = second_moment(seen)
        return [float((error @ moment).mul_(_weighed(error, outputs)).sum()) for error in errors]
    values = seen.values.float()
    values *= token_weights(values, seen.emphasis).sqrt()
    effects = (error @ values.T for error in errors)
    return [float((effect * _weighed(effect, outputs)).sum()) for effect in effects]


def _activation_error(seen: Seen, form: InputForm, cost: Tensor, limit: float) -> float:
    """Channels round independently, so their squared errors add."""
    total = 0.0
    for stored, emphasis in seen.chunks():
        values = stored.float()
        total += float(form.round(values, limit).sub_(values).square_() @ cost @ token_weights(values, emphasis)[:, 0])
    return total
