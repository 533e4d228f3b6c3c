"""Maxima of the weights along the axis that tensor parallelism splits, for the `params` of measurement files."""

import torch
from torch import Tensor

from kiln.core.calibration.observers import maxabs
from kiln.core.calibration.statistics import Statistics
from kiln.core.checkpoint.architecture import HEAD, Layer
from kiln.core.checkpoint.checkpoint import Checkpoint
from kiln.core.errors import InputError
from kiln.kernels.maxabs import column_maxabs

HEAD_ROWS_AT_ONCE = 8192


def record_layer_weights(checkpoint: Checkpoint, layer: Layer, statistics: Statistics) -> None:
    for linear in layer.linears:
        ranges = []
        for member in linear.members:
            weight = checkpoint.tensors.read(f"{member}.weight")
            ranges.append(_finite(column_maxabs(weight) if linear.kind == "row" else maxabs(weight, 1), member))
        statistics.raise_to(f"{linear.node}/weight", torch.cat(ranges))
    if experts := layer.experts:
        gate_ups, downs = [], []
        for expert in range(experts.count):
            gate_up, down = checkpoint.expert_gate_up(experts, expert), checkpoint.expert_down(experts, expert)
            name = f"{experts.block}.experts.{expert}"
            gate_ups.append(_finite(maxabs(gate_up, 1).view(2, -1).amax(0), name))
            downs.append(_finite(column_maxabs(down), name))
        statistics.raise_to(f"{experts.node}/w13", torch.stack(gate_ups))
        statistics.raise_to(f"{experts.node}/w2", torch.stack(downs))


def record_head_weights(checkpoint: Checkpoint, statistics: Statistics) -> None:
    name = checkpoint.head_weight
    starts = range(0, checkpoint.tensors.describe(name).shape[0], HEAD_ROWS_AT_ONCE)
    rows = [maxabs(checkpoint.tensors.read_rows(name, start, start + HEAD_ROWS_AT_ONCE), 1) for start in starts]
    statistics.raise_to(f"{HEAD}/weight", _finite(torch.cat(rows), name.removesuffix(".weight")))


def _finite(ranges: Tensor, module: str) -> Tensor:
    if not ranges.isfinite().all():
        raise InputError(f"The weight of {module} holds NaN or infinity. The checkpoint is damaged: fetch it again.")
    return ranges
