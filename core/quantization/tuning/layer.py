"""Tune the matrices of one decoder layer, and fold their smoothing scales into the norms and up projections."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Experts, Layer
from kiln.core.quantization.grid import SMALLEST_NORMAL, snap
from kiln.core.quantization.groups import Group
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Activations, LayerInputs
from kiln.core.quantization.tuning.folds import Folds, scales_with_up
from kiln.core.quantization.tuning.hessians import second_moment
from kiln.core.quantization.tuning.matrix import (
    Matrix,
    SmoothingLimits,
    TuningData,
    group_scales,
    rescaled,
    tune_matrix,
)
from kiln.core.quantization.tuning.norms import NormFolding
from kiln.core.quantization.tuning.report import MatrixReport
from kiln.core.quantization.tuning.settings import Budget
from kiln.kernels.fp8 import to_fp8
from kiln.kernels.maxabs import column_maxabs

LEAST_SMOOTHING = 2.0**-7  # Gemma stores a gain less one, and BF16 cannot come much nearer to -1


@dataclass(frozen=True)
class Job:
    """What stays the same for all layers."""

    checkpoint: Checkpoint
    scheme: Scheme
    scales: Scales
    groups: dict[str, Group]  # those that become FP8
    channels: Mapping[str, Tensor]  # by group: the measured range of each input channel
    budget: Budget
    device: torch.device


@dataclass
class LayerTuner:
    job: Job
    layer: Layer
    module: nn.Module
    fit: LayerInputs
    held_out: dict[str, LayerInputs]
    outputs: dict[str, Tensor]  # by group, where the Hessian over the outputs is known
    folds: Folds
    overrides: dict[str, Tensor] = field(default_factory=dict)
    reports: list[MatrixReport] = field(default_factory=list)

    def tune(self) -> None:
        attention = self.layer.attention_linears
        for linear in attention:
            self._tune(linear.name, self._data(linear.name))
        mlps = [linear.name for linear in self.layer.linears if linear.kind != "router" and linear not in attention]
        for gate_up, down in zip(mlps[::2], mlps[1::2], strict=True):
            self._tune_mlp(gate_up, down, self._data(gate_up), self._data(down), down in self.folds.downs)
        if (experts := self.layer.experts) and experts.matrices(0)[0] in self.job.groups:
            self._tune_experts(experts)

    def _tune_experts(self, experts: Experts) -> None:
        prior = second_moment(self.fit.of_all_experts())
        folds = len(experts.first_rows) == 2 and scales_with_up(self.module.get_submodule(experts.module))
        for expert in range(experts.count):
            gate_up, down = experts.matrices(expert)
            fit = self.fit.of_expert(expert)
            held_out = {text: pair for text, inputs in self.held_out.items() if (pair := inputs.of_expert(expert))}
            if not (fit and held_out):
                self.reports += [MatrixReport(name, tuned=False, error_ratios={}) for name in (down, gate_up)]
                continue
            outer = TuningData(fit[0], {text: pair[0] for text, pair in held_out.items()}, prior=prior)
            inner = TuningData(fit[1], {text: pair[1] for text, pair in held_out.items()})
            self._tune_mlp(gate_up, down, outer, inner, folds)

    def _tune_mlp(self, gate_up: str, down: str, outer: TuningData, inner: TuningData, folds: bool) -> None:
        """Tune down, and then gate and up: down's smoothing scales change the rows of up."""
        group = self.job.groups.get(gate_up)
        if not (folds and group and down in self.job.groups):
            self._tune(down, inner)
            self._tune(gate_up, outer)
            return

        matrix = self._matrix(group)
        up_rows = matrix.weight.chunk(2)[1]
        floors = SMALLEST_NORMAL * matrix.weight_scale.max() / (up_rows.square().mean(1).sqrt() + 1e-30)
        limits = SmoothingLimits(self._ranges(down, inner), floors.clamp(LEAST_SMOOTHING, 1))
        smoothing = self._tune_group(self.job.groups[down], inner, limits)
        if smoothing is not None:
            weight = matrix.weight * torch.cat([torch.ones_like(smoothing), smoothing])[:, None]
            matrix = replace(matrix, weight=weight, weight_scale=rescaled(weight, matrix.weight_scale, self.job.scheme))
            # In case it falls back: the writer would round the source's rows, which are not smoothed.
            nearest = snap(matrix.weight / matrix.weight_scale, self.job.scheme.device.fp8_max)
            self._store(group, nearest, matrix.weight_scale, matrix.input_scale)
        self._tune(gate_up, outer, matrix)

    def _tune(self, name: str, data: TuningData, matrix: Matrix | None = None) -> None:
        if not (group := self.job.groups.get(name)):
            return
        if name not in self.folds.norms:
            self._tune_group(group, data, None, matrix)
            return

        gain, norm = self.folds.norms[name]
        folding = NormFolding(self.job.checkpoint.tensors.read(gain), norm)
        ranges = self._ranges(name, data)
        limits = SmoothingLimits(ranges, torch.full_like(ranges, LEAST_SMOOTHING), folding.nearest)
        if (smoothing := self._tune_group(group, data, limits, matrix)) is not None:
            self.overrides[gain] = folding.weight_with(smoothing)

    def _tune_group(
        self, group: Group, data: TuningData, limits: SmoothingLimits | None, matrix: Matrix | None = None
    ) -> Tensor | None:
        """Tune and store one group. Returns the smoothing scales that must now be folded in before it, if any."""
        tuned = tune_matrix(matrix or self._matrix(group), data, limits, self.job.scheme, self.job.budget)
        changed = int((tuned.scaling.smoothing != 1).sum()) if tuned.wins else 0
        self.reports.append(MatrixReport(group.name, tuned.wins, tuned.error_ratios, changed))
        if tuned.wins:
            self._store(group, tuned.values, tuned.weight_scale, tuned.scaling.scale)
        return tuned.scaling.smoothing if changed else None

    def _data(self, name: str) -> TuningData:
        held_out = {text: inputs.of_linear(name) for text, inputs in self.held_out.items()}
        return TuningData(self.fit.of_linear(name), held_out, self.outputs.get(name))

    def _matrix(self, group: Group) -> Matrix:
        weight_scale, input_scale = group_scales(group, self.job.scales.tensors)
        return Matrix(group.read().to(self.job.device).float(), weight_scale.to(self.job.device), input_scale)

    def _ranges(self, name: str, data: TuningData) -> Tensor:
        """Each input channel's range on any text.

        Tuning sees only part of what was measured, and a smaller scale must hold all of it.
        """
        every: list[Activations] = [data.fit, *data.held_out.values()]
        ranges = torch.stack([column_maxabs(activations.values) for activations in every]).amax(0)
        if (measured := self.job.channels.get(name)) is not None:
            return torch.maximum(ranges, measured.to(ranges.device))
        peak = max(
            (row.maxabs for row in self.job.scales.rows if row.module == name and row.quantity == "input"), default=0
        )
        return ranges * max(1, peak / (float(ranges.max()) + 1e-30))

    def _store(self, group: Group, values: Tensor, weight_scale: Tensor, input_scale: float | None) -> None:
        rows, per_row = list(group.rows), self.job.scheme.method.per_row
        codes = to_fp8(values.cpu().contiguous(), 1.0, self.job.scheme.device.fp8_max).split(rows)
        weight_scales = weight_scale.cpu().split(rows) if per_row else [weight_scale.cpu()] * len(rows)
        for member, part, scale in zip(group.members, codes, weight_scales, strict=True):
            self.overrides |= {f"{member}.weight": part.clone(), f"{member}.weight_scale": scale.clone()}
            if input_scale is not None:
                self.overrides[f"{member}.input_scale"] = torch.tensor([input_scale])
