"""Tune fused matrices, and keep each result only if it beats rounding to nearest on all held-out text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.numerics.grid import through_fp8
from kiln.core.quantization.groups import Group
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Activations, token_weights
from kiln.core.quantization.tuning.hessians import input_hessian
from kiln.core.quantization.tuning.rounding import SLAB_ROWS, round_weight
from kiln.core.quantization.tuning.settings import Budget
from kiln.core.quantization.tuning.smoothing import InputScaling, dynamic_scaling, static_scaling
from kiln.kernels.maxabs import column_maxabs

VALIDATION_TOKENS = 640  # of each held-out text, for the error of the weights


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
class Task:
    matrix: Matrix
    data: TuningData
    limits: SmoothingLimits | None  # None if its input cannot be smoothed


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


def tune_matrices(
    tasks: Sequence[Task], scheme: Scheme, budget: Budget, dtype: torch.dtype = torch.float32
) -> list[Tuned]:
    """Tune matrices of one shape, whose rounding goes as one batch. `dtype` is that of the products over tokens."""
    first, limit = tasks[0].matrix.weight, scheme.device.fp8_max
    smoothed = first.new_empty(len(tasks), *first.shape)
    hessians = first.new_empty(len(tasks), first.shape[1], first.shape[1])
    choices = [_choose_scaling(task, scheme, weight) for task, weight in zip(tasks, smoothed, strict=True)]
    for task, choice, hessian in zip(tasks, choices, hessians, strict=True):
        smoothing = choice.scaling.smoothing
        input_hessian(task.data.fit, task.data.prior, dtype, hessian).mul_(smoothing).mul_(smoothing[:, None])
    scales = torch.stack([choice.weight_scale.view(-1, 1) for choice in choices])
    rounded = round_weight(smoothed, scales, limit, hessians, tasks[0].data.outputs, budget)
    return [_validate(*tuned, limit, dtype) for tuned in zip(tasks, choices, rounded, strict=True)]


@dataclass(frozen=True)
class _Choice:
    scaling: InputScaling
    weight_scale: Tensor
    before: dict[str, float]  # by held-out text: the cost of rounding the inputs, without this scaling
    after: dict[str, float]


def _choose_scaling(task: Task, scheme: Scheme, smoothed: Tensor) -> _Choice:
    """Also fills `smoothed` with the weight that goes with the choice."""
    matrix, data, weight = task.matrix, task.data, task.matrix.weight
    cost = torch.mul(weight, _weighed(weight, data.outputs), out=smoothed).sum(0)  # [K]: of an input's squared error

    def errors(scaling: InputScaling) -> dict[str, float]:
        limit = scheme.device.fp8_max
        return {name: _activation_error(inputs, scaling, cost, limit) for name, inputs in data.held_out.items()}

    before = errors(plain := InputScaling(torch.ones_like(cost), matrix.input_scale))
    if task.limits:
        after = errors(proposal := _propose_scaling(matrix, data.fit, task.limits, cost, scheme))
        if all(after[name] < before[name] for name in before):
            torch.div(weight, proposal.smoothing, out=smoothed)
            return _Choice(proposal, rescaled(smoothed, matrix.weight_scale, scheme), before, after)
    smoothed.copy_(weight)
    return _Choice(plain, matrix.weight_scale, before, before)


def _validate(task: Task, choice: _Choice, values: Tensor, limit: float, dtype: torch.dtype) -> Tuned:
    weight, outputs = task.matrix.weight, task.data.outputs
    probes = {name: _probe(activations).to(dtype) for name, activations in task.data.held_out.items()}
    nearest, tuned = dict(choice.before), dict(choice.after)
    step = SLAB_ROWS if outputs is None and weight.is_cpu else len(weight)
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        before, after = (one[rows] if one.ndim == 2 else one for one in (task.matrix.weight_scale, choice.weight_scale))
        for sums, stored in (
            (nearest, through_fp8(weight[rows], before if before.ndim == 2 else float(before), limit)),
            (tuned, (values[rows] * after).mul_(choice.scaling.smoothing)),
        ):
            error = stored.sub_(weight[rows]).to(dtype)
            for name, probe in probes.items():
                effect = (error @ probe.T).float()
                sums[name] += float((effect * _weighed(effect, outputs)).sum())
    ratios = {name: (tuned[name] + 1e-30) / (nearest[name] + 1e-30) for name in probes}
    return Tuned(values, choice.weight_scale, choice.scaling, ratios)


def _probe(activations: Activations) -> Tensor:
    """Weighted tokens that stand for all. Each is set against thousands of outputs, so a few hundred are enough."""
    some = activations.thinned(VALIDATION_TOKENS)
    values = some.values.float()
    emphasis = some.emphasis * (activations.emphasis.sum() / (some.emphasis.sum() + 1e-30))
    return values.mul_(token_weights(values, emphasis).sqrt())


def rescaled(weight: Tensor, scale: Tensor, scheme: Scheme) -> Tensor:
    """The scale for a weight that smoothing has changed. One for a whole tensor stays as long as the values fit."""
    if scheme.method.per_row:
        return scheme.method.weight_scale(weight.cpu(), scheme.device).to(weight.device)
    peak = float(column_maxabs(weight).max())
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
        limit, typical = (
            scheme.device.fp8_max,
            float(torch.linalg.vector_norm(matrix.weight, dim=1).square().mean().div(len(cost)).sqrt()),
        )
        roomiest = scheme.method.weight_scale_from_maxabs(typical * limit / 2, scheme.device)
        room = 0.95 * limit * max(roomiest, float(matrix.weight_scale.max()))
        floors = torch.maximum(limits.floors, column_maxabs(matrix.weight) / room)
        scaling = static_scaling(activations, limits.ranges, cost, floors, matrix.input_scale, scheme)
    return InputScaling(limits.nearest(scaling.smoothing), scaling.scale)


def _weighed(errors: Tensor, outputs: Tensor | None) -> Tensor:
    """Multiply [N, any] by the Hessian over the outputs."""
    return errors if outputs is None else (outputs @ errors.unflatten(0, (len(outputs), -1))).flatten(0, 1)


def _activation_error(activations: Activations, scaling: InputScaling, cost: Tensor, limit: float) -> float:
    """The cost of rounding the inputs. Channels round independently, so their squared errors add."""
    total = 0.0
    for stored, emphasis in activations.chunks(256):
        values = stored.float()
        total += float(
            scaling.round(values, limit).sub_(values).square_() @ cost @ token_weights(values, emphasis)[:, 0]
        )
    return total
