"""Tune fused groups, and fold their smoothing scales into the norms and up projections."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.groups import Group
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import Activations
from kiln.core.quantization.tuning.folds import Folds
from kiln.core.quantization.tuning.matrix import Matrix, SmoothingLimits, Task, TuningData, tune_matrices
from kiln.core.quantization.tuning.norms import NormFolding
from kiln.core.quantization.tuning.report import MatrixReport
from kiln.core.quantization.tuning.settings import Budget
from kiln.kernels.maxabs import column_maxabs

LEAST_SMOOTHING = 2.0**-7  # Gemma stores a gain less one, and BF16 cannot come much nearer to -1


@dataclass(frozen=True)
class Job:
    """What stays the same for all layers."""

    checkpoint: Checkpoint
    scheme: Scheme
    scales: Scales
    groups: dict[str, Group]  # those that are quantized
    channels: Mapping[str, Tensor]  # by group: the measured range of each input channel
    budget: Budget
    device: torch.device
    dtype: torch.dtype  # of the products over tokens


@dataclass(frozen=True)
class Mlp:
    gate_up: str
    down: str
    outer: TuningData  # of gate and up
    inner: TuningData  # of down


@dataclass
class GroupTuner:
    """Collects the tensors and the reports of the groups that it tunes."""

    job: Job
    folds: Folds
    count: Callable[[int], None] = lambda weights: None  # hears how many more are done
    overrides: dict[str, Tensor] = field(default_factory=dict)
    reports: list[MatrixReport] = field(default_factory=list)

    def tune_mlps(self, mlps: list[Mlp], folds: bool) -> None:
        """Tune down, and then gate and up: down's smoothing scales change the rows of up. All have one shape."""
        groups = self.job.groups
        if not (folds and all(mlp.gate_up in groups and mlp.down in groups for mlp in mlps)):
            self.tune({mlp.down: mlp.inner for mlp in mlps})
            self.tune({mlp.gate_up: mlp.outer for mlp in mlps})
            return

        matrices, downs = {mlp.gate_up: self._matrix(groups[mlp.gate_up]) for mlp in mlps}, {}
        for mlp in mlps:
            up_rows = matrices[mlp.gate_up].weight.chunk(2)[1]
            typical = torch.linalg.vector_norm(up_rows, dim=1) / up_rows.shape[1] ** 0.5
            floors = groups[mlp.gate_up].format.smallest(matrices[mlp.gate_up].weight_scale) / (typical + 1e-30)
            limits = SmoothingLimits(self._ranges(mlp.down, mlp.inner), floors.clamp(LEAST_SMOOTHING, 1))
            downs[mlp.down] = Task(self._matrix(groups[mlp.down]), mlp.inner, limits)
        smoothings = self._run(downs)
        del downs
        outer = {mlp.gate_up: mlp.outer for mlp in mlps}
        for mlp in (mlp for mlp in mlps if mlp.down in smoothings):
            matrix, smoothing = matrices[mlp.gate_up], smoothings[mlp.down]
            matrix.weight.chunk(2)[1].mul_(smoothing[:, None])
            scale = matrix.format.rescaled(matrix.weight, matrix.weight_scale)
            matrices[mlp.gate_up] = replace(matrix, weight_scale=scale)
            if (outputs := mlp.outer.outputs) is not None:
                by_row = torch.cat([torch.ones_like(smoothing), smoothing]).view(len(outputs), -1, 1)
                outer[mlp.gate_up] = replace(mlp.outer, outputs=outputs / by_row / by_row.mT)
        self.tune(outer, matrices)
        for mlp in mlps:  # where it fell back, the writer would round the source's rows, which are not smoothed
            matrix, group = matrices[mlp.gate_up], groups[mlp.gate_up]
            if mlp.down in smoothings and not self.overrides.keys() >= group.sizes.keys():
                nearest = matrix.format.on_grid(matrix.weight, matrix.weight_scale)
                self._store(group, nearest, matrix.weight_scale, matrix.input_scale)

    def tune(self, data: dict[str, TuningData], matrices: Mapping[str, Matrix] = {}) -> None:
        """Tune those of these groups that are quantized. All have one shape."""
        tasks, norms = {}, {}
        for name in (name for name in data if name in self.job.groups):
            limits = None
            if name in self.folds.norms:
                gain, norm = self.folds.norms[name]
                norms[name] = folding = NormFolding(self.job.checkpoint.tensors.read(gain), norm)
                ranges = self._ranges(name, data[name])
                limits = SmoothingLimits(ranges, torch.full_like(ranges, LEAST_SMOOTHING), folding.nearest)
            tasks[name] = Task(matrices.get(name) or self._matrix(self.job.groups[name]), data[name], limits)
        for name, smoothing in self._run(tasks).items():
            self.overrides[self.folds.norms[name][0]] = norms[name].weight_with(smoothing)

    def _run(self, tasks: dict[str, Task]) -> dict[str, Tensor]:
        """Tune and store the groups. Returns the smoothing scales that must now be folded in before some of them."""
        job, smoothings = self.job, dict[str, Tensor]()
        results = tune_matrices([*tasks.values()], job.scheme, job.budget, job.dtype) if tasks else []
        for name, tuned in zip(tasks, results, strict=True):
            changed = int((tuned.scaling.smoothing != 1).sum()) if tuned.wins else 0
            norm = self.folds.norms[name][0] if changed and name in self.folds.norms else None
            self.reports.append(MatrixReport(name, tuned.wins, tuned.error_ratios, changed, norm))
            if tuned.wins:
                self._store(job.groups[name], tuned.values, tuned.weight_scale, tuned.scaling.scale)
            smoothings |= {name: tuned.scaling.smoothing} if changed else {}
            self.count(tuned.values.numel())
        return smoothings

    def _matrix(self, group: Group) -> Matrix:
        weight = group.read().to(self.job.device, torch.float32, copy=True)
        return Matrix(weight, *group.format.scales(group.members, weight, self.job.scales.tensors), group.format)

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
        self.overrides |= group.tensors(group.format.encode(values.cpu()), weight_scale.cpu(), input_scale)
