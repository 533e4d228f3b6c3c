"""Maxima of the weights along the axis that tensor parallelism splits."""

import torch

from kiln.core.calibration.observers import maxabs
from kiln.core.calibration.statistics import Statistics
from kiln.core.checkpoint.finite import finite
from kiln.core.models.architecture import HEAD
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer
from kiln.kernels.maxabs import column_maxabs

HEAD_ROWS_AT_ONCE = 8192


def record_layer_weights(checkpoint: Checkpoint, layer: Layer, statistics: Statistics) -> None:
    for linear in layer.linears:
        ranges = []
        for member in linear.members:
            weight = checkpoint.tensors.read(f"{member}.weight")
            by_channel = column_maxabs(weight) if linear.kind == "row" else maxabs(weight, 1)
            ranges.append(finite(by_channel, f"{member}.weight"))
        statistics.raise_to(f"{linear.name}/weight", torch.cat(ranges))
    if experts := layer.experts:
        gate_ups, downs = [], []
        for expert in range(experts.count):
            gate_up, down = checkpoint.expert_gate_up(experts, expert), checkpoint.expert_down(experts, expert)
            names = experts.stacked or [f"{member}.weight" for member in experts.members(expert)]
            gate_ups.append(finite(maxabs(gate_up, 1).view(-1, experts.width).amax(0), " or ".join(names[:-1])))
            downs.append(finite(column_maxabs(down), names[-1]))
        statistics.raise_to(f"{experts.name}/gate_up", torch.stack(gate_ups))
        statistics.raise_to(f"{experts.name}/down", torch.stack(downs))


def record_head_weights(checkpoint: Checkpoint, statistics: Statistics) -> None:
    name = checkpoint.head_weight
    starts = range(0, checkpoint.tensors.describe(name).shape[0], HEAD_ROWS_AT_ONCE)
    rows = [maxabs(checkpoint.tensors.read_rows(name, start, start + HEAD_ROWS_AT_ONCE), 1) for start in starts]
    statistics.raise_to(f"{HEAD}/weight", finite(torch.cat(rows), name))
