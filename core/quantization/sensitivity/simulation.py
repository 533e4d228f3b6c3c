"""A bundle's arithmetic in plain torch: what its quantized matrices compute."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer
from kiln.core.numerics.grid import through_fp8
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scheme import Scheme

Forward = Callable[..., Tensor]  # takes a module's arguments, and gives float32


@dataclass(frozen=True)
class RoundedMatrix:
    weight: Tensor  # float32 [N, K], with its scale applied
    input_scale: float | None
    limit: float | None  # None: inputs are not rounded
    bias: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = through_fp8(inputs, self.input_scale, self.limit) if self.limit else inputs.float()
        outputs = inputs @ self.weight.T
        return outputs if self.bias is None else outputs + self.bias


class RoundedModel:
    """A bundle's weights, rounded to nearest, and its activations. Its KV cache is left as it is."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` are the bundle's scales, by their names in it."""
        self._groups = {group.name: group for group in fused_groups(checkpoint, scheme)}
        self._limit, self.tensors = scheme.device.fp8_max, tensors

    def forwards(
        self, layer: Layer, module: nn.Module, device: torch.device
    ) -> Iterator[tuple[str, nn.Module, Forward]]:
        """For each part of a loaded layer that is quantized: its group's name, the part, and its new forward."""
        for linear in (linear for linear in layer.linears if linear.name in self._groups):
            fused = self._matrix(linear.name, device)
            for path, rows in zip(
                linear.modules, fused.weight.split(list(self._groups[linear.name].rows)), strict=True
            ):
                part: Any = module.get_submodule(path)
                yield linear.name, part, replace(fused, weight=rows, bias=part.bias)
        if (experts := layer.experts) and experts.matrices(0)[0] in self._groups:
            routed: Any = module.get_submodule(experts.module)
            names = map(experts.matrices, range(experts.count))
            matrices = [(self._matrix(gate_up, device), self._matrix(down, device)) for gate_up, down in names]
            yield experts.name, routed, partial(_mix_experts, matrices, routed.activation)

    def _matrix(self, name: str, device: torch.device) -> RoundedMatrix:
        form, weight = (group := self._groups[name]).format, self._groups[name].read().to(device)
        scale, input_scale = form.scales(group.members, weight, self.tensors)
        return RoundedMatrix(form.nearest(weight, scale), input_scale, self._limit if form.rounds_inputs else None)


def _mix_experts(
    matrices: list[tuple[RoundedMatrix, RoundedMatrix]],
    activation: Forward,
    hidden: Tensor,
    chosen: Tensor,
    shares: Tensor,
) -> Tensor:
    output, chosen = torch.zeros_like(hidden, dtype=torch.float32), chosen.cpu()
    for expert, (gate_up, down) in enumerate(matrices):
        tokens, choices = (chosen == expert).nonzero().to(hidden.device).unbind(1)
        output.index_add_(0, tokens, down(activation(gate_up(hidden[tokens]))) * shares[tokens, choices][:, None])
    return output
