"""Tune fused matrices, and keep each result only if it beats rounding to nearest on all held-out text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kiln.core.quantization.formats.format import WeightFormat
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Activations, token_weights
from kiln.core.quantization.tuning.hessians import input_hessian
from kiln.core.quantization.tuning.rounding import SLAB_ROWS, round_weight
from kiln.core.quantization.tuning.settings import Budget
from kiln.core.quantization.tuning.smoothing import InputScaling, dynamic_scaling, equalising, static_scaling
from kiln.kernels.int4 import scaled
from kiln.kernels.maxabs import column_maxabs

VALIDATION_TOKENS = 640  # of each held-out text, for the error of the weights


@dataclass(frozen=True)
class Matrix:
    """A fused weight, with the scales that rounding to nearest would use."""

    weight: Tensor  # float32 [N, K]
    weight_scale: Tensor  # [1] or [N, groups]
    input_scale: float | None
    format: WeightFormat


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
    values: Tensor  # [N, K], on the format's grid
    weight_scale: Tensor
    scaling: InputScaling
    error_ratios: dict[str, float]  # by held-out text: the squared error of the outputs, over that of nearest

    @property
    def wins(self) -> bool:
        return bool(self.error_ratios) and all(ratio < 1 for ratio in self.error_ratios.values())


def tune_matrices(
    tasks: Sequence[Task], scheme: Scheme, budget: Budget, dtype: torch.dtype = torch.float32
) -> list[Tuned]:
    """Tune matrices of one shape and format, as one batch. `dtype` is that of the products over tokens."""
    first, form = tasks[0].matrix.weight, tasks[0].matrix.format
    smoothed = first.new_empty(len(tasks), *first.shape)
    hessians = first.new_empty(len(tasks), first.shape[1], first.shape[1])
    choices = []
    for task, weight, hessian in zip(tasks, smoothed, hessians, strict=True):
        energy = input_hessian(task.data.fit, task.data.prior, dtype, hessian).diagonal()
        choices.append(_for_inputs(task, scheme, weight) if form.rounds_inputs else _for_weights(task, energy, weight))
        hessian.mul_(choices[-1].scaling.smoothing).mul_(choices[-1].scaling.smoothing[:, None])
    scales = torch.stack([choice.rows_scale for choice in choices])
    rounded = round_weight(smoothed, scales, form, hessians, tasks[0].data.outputs, budget)
    return [_validate(*tuned, dtype) for tuned in zip(tasks, choices, rounded, strict=True)]


@dataclass(frozen=True)
class _Choice:
    scaling: InputScaling
    weight_scale: Tensor
    before: dict[str, float]  # by held-out text: the cost of rounding the inputs, without this scaling
    after: dict[str, float]

    @property
    def rows_scale(self) -> Tensor:
        return self.weight_scale.view(len(self.weight_scale), -1)


def _for_weights(task: Task, energy: Tensor, smoothed: Tensor) -> _Choice:
    """Smooth for the sake of the weights, where only they are rounded. Also fills `smoothed`."""
    matrix, free = task.matrix, dict.fromkeys(task.data.held_out, 0.0)
    smoothing = torch.ones_like(energy)
    if limits := task.limits:
        smoothing = limits.nearest(torch.maximum(equalising(matrix.weight, energy), limits.floors))
    torch.div(matrix.weight, smoothing, out=smoothed)
    scale = matrix.format.rescaled(smoothed, matrix.weight_scale, energy * smoothing.square())
    return _Choice(InputScaling(smoothing, None), scale, free, free)


def _for_inputs(task: Task, scheme: Scheme, smoothed: Tensor) -> _Choice:
    """Smooth for the sake of the inputs. Also fills `smoothed` with the weight that goes with the choice."""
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
            return _Choice(proposal, matrix.format.rescaled(smoothed, matrix.weight_scale), before, after)
    smoothed.copy_(weight)
    return _Choice(plain, matrix.weight_scale, before, before)


def _validate(task: Task, choice: _Choice, values: Tensor, dtype: torch.dtype) -> Tuned:
    weight, outputs = task.matrix.weight, task.data.outputs
    probes = {name: _probe(activations).to(dtype) for name, activations in task.data.held_out.items()}
    nearest, tuned = dict(choice.before), dict(choice.after)
    step = SLAB_ROWS if outputs is None and weight.is_cpu else len(weight)
    for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
        before, after = (one[rows] if one.ndim == 2 else one for one in (task.matrix.weight_scale, choice.weight_scale))
        for sums, stored in (
            (nearest, task.matrix.format.nearest(weight[rows], before)),
            (tuned, scaled(values[rows], after.view(len(after), -1)).mul_(choice.scaling.smoothing)),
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
