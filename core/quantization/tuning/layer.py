"""Tune the matrices of one decoder layer, and fold their inputs' factors into the norms and up projections."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from kiln.core.inc.nodes import leaf_name
from kiln.core.models.architecture import Experts, Layer
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.grid import SMALLEST_NORMAL, snap
from kiln.core.quantization.groups import Group
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.tuning.capture import LayerInputs, Seen
from kiln.core.quantization.tuning.hessians import second_moment
from kiln.core.quantization.tuning.matrix import Evidence, Matrix, Producer, group_scales, rescaled, tune_matrix
from kiln.core.quantization.tuning.norms import NormFolding
from kiln.core.quantization.tuning.report import MatrixReport
from kiln.core.quantization.tuning.settings import Budget
from kiln.kernels.fp8 import to_fp8
from kiln.kernels.maxabs import column_maxabs

LEAST_FACTOR = 2.0**-7  # Gemma stores a gain less one, and BF16 cannot come much nearer to -1
# Attention's linears that are alone in reading a norm. Factors for o_proj would change what the KV cache holds.
SOLE_READERS = {"qkv_proj": "input_layernorm", "q_b_proj": "self_attn.q_a_layernorm"}


@dataclass(frozen=True)
class Job:
    """What stays the same for all layers."""

    checkpoint: Checkpoint
    scheme: Scheme
    scales: Scales
    groups: dict[str, Group]  # by node: those that become FP8
    maxima: Mapping[str, Tensor]  # as measured, by channel
    budget: Budget
    device: torch.device


@dataclass
class LayerTuner:
    job: Job
    layer: Layer
    module: nn.Module
    fit: LayerInputs
    held_out: dict[str, LayerInputs]
    outputs: dict[str, Tensor]  # by node, where the curvature over the outputs is known
    overrides: dict[str, Tensor] = field(default_factory=dict)
    reports: list[MatrixReport] = field(default_factory=list)

    def tune(self) -> None:
        mlp = []
        for linear in (linear for linear in self.layer.linears if linear.kind != "router"):
            if linear.module.startswith("self_attn."):
                self._tune(linear.node, self._evidence(linear.node), norm=SOLE_READERS.get(leaf_name(linear.node)))
            else:
                mlp.append(linear.node)
        if mlp:
            gate_up, down = mlp
            sandwiched = hasattr(self.module, "pre_feedforward_layernorm")
            norm = "pre_feedforward_layernorm" if sandwiched else "post_attention_layernorm"
            measured = self.job.maxima.get(f"{down}/input")
            # In a sparse layer the norm also feeds the router, whose choices must not move.
            self._tune_mlp(
                gate_up,
                down,
                self._evidence(gate_up),
                self._evidence(down),
                measured,
                None if self.layer.experts else norm,
            )
        if (experts := self.layer.experts) and f"{experts.node}.w2_list.0" in self.job.groups:
            self._tune_experts(experts)

    def _tune_experts(self, experts: Experts) -> None:
        prior, measured = second_moment(self.fit.of_all_experts()), self.job.maxima.get(f"{experts.node}/inner")
        for expert in range(experts.count):
            gate_up, down = (f"{experts.node}.{matrices}.{expert}" for matrices in ("w13_list", "w2_list"))
            fit = self.fit.of_expert(expert)
            held_out = {name: seen for name, inputs in self.held_out.items() if (seen := inputs.of_expert(expert))}
            if not (fit and held_out):
                self.reports += [MatrixReport(node, tuned=False, error_ratios={}) for node in (down, gate_up)]
                continue
            outer = Evidence(fit[0], {name: seen[0] for name, seen in held_out.items()}, prior=prior)
            inner = Evidence(fit[1], {name: seen[1] for name, seen in held_out.items()})
            self._tune_mlp(gate_up, down, outer, inner, None if measured is None else measured[expert], None)

    def _tune_mlp(
        self, gate_up: str, down: str, outer: Evidence, inner: Evidence, measured: Tensor | None, norm: str | None
    ) -> None:
        """Down goes first, because its factors change the rows of up."""
        group = self.job.groups.get(gate_up)
        if not group or down not in self.job.groups or f"{group.members[-1]}.bias" in self.job.checkpoint.tensors.info:
            self._tune(down, inner)
            self._tune(gate_up, outer, norm=norm)
            return

        matrix = self._matrix(group)
        up_rows = matrix.weight.chunk(2)[1]
        floors = SMALLEST_NORMAL * matrix.weight_scale.max() / (up_rows.square().mean(1).sqrt() + 1e-30)
        producer = Producer(self._ranges(down, inner, measured), floors.clamp(LEAST_FACTOR, 1))
        factors = self._tune_group(self.job.groups[down], inner, producer)
        if factors is not None:
            weight = matrix.weight * torch.cat([torch.ones_like(factors), factors])[:, None]
            matrix = replace(matrix, weight=weight, weight_scale=rescaled(weight, matrix.weight_scale, self.job.scheme))
            # In case it falls back: the writer would round the source's rows, which lack the factors.
            nearest = snap(matrix.weight / matrix.weight_scale, self.job.scheme.device.fp8_max)
            self._store(group, nearest, matrix.weight_scale, matrix.input_scale)
        self._tune(gate_up, outer, norm=norm, matrix=matrix)

    def _tune(self, node: str, evidence: Evidence, norm: str | None = None, matrix: Matrix | None = None) -> None:
        if not (group := self.job.groups.get(node)):
            return
        if norm is None:
            self._tune_group(group, evidence, None, matrix)
            return

        name = f"{self.layer.name}.{norm}.weight"
        folding = NormFolding(self.job.checkpoint.tensors.read(name), self.module.get_submodule(norm))
        ranges = self._ranges(node, evidence, self.job.maxima.get(f"{node}/input"))
        producer = Producer(ranges, torch.full_like(ranges, LEAST_FACTOR), folding.nearest)
        if (factors := self._tune_group(group, evidence, producer, matrix)) is not None:
            self.overrides[name] = folding.weight_with(factors)

    def _tune_group(
        self, group: Group, evidence: Evidence, producer: Producer | None, matrix: Matrix | None = None
    ) -> Tensor | None:
        """The factors that the producer must now apply, if any."""
        tuned = tune_matrix(matrix or self._matrix(group), evidence, producer, self.job.scheme, self.job.budget)
        changed = int((tuned.form.factors != 1).sum()) if tuned.wins else 0
        self.reports.append(MatrixReport(group.node, tuned.wins, tuned.error_ratios, changed))
        if tuned.wins:
            self._store(group, tuned.values, tuned.weight_scale, tuned.form.scale)
        return tuned.form.factors if changed else None

    def _evidence(self, node: str) -> Evidence:
        held_out = {name: inputs.of_linear(node) for name, inputs in self.held_out.items()}
        return Evidence(self.fit.of_linear(node), held_out, self.outputs.get(node))

    def _matrix(self, group: Group) -> Matrix:
        weight_scale, input_scale = group_scales(group, self.job.scales.tensors)
        return Matrix(group.read().to(self.job.device).float(), weight_scale.to(self.job.device), input_scale)

    def _ranges(self, node: str, evidence: Evidence, measured: Tensor | None) -> Tensor:
        """Tuning sees only part of what was measured, and a smaller scale must hold all of it."""
        every: list[Seen] = [evidence.fit, *evidence.held_out.values()]
        ranges = torch.stack([column_maxabs(seen.values) for seen in every]).amax(0)
        if measured is not None:
            return torch.maximum(ranges, measured.to(ranges.device))
        peak = max(
            (row.maxabs for row in self.job.scales.rows if row.module == node and row.quantity == "input"), default=0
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
