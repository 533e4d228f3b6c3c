"""A bundle's arithmetic in plain torch: what its matrices compute, and how far that moves the model's output."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.checkpoint.architecture import Experts, Layer
from kiln.core.checkpoint.checkpoint import Checkpoint
from kiln.core.quantization.fidelity.grid import through_fp8
from kiln.core.quantization.fidelity.logits import HEAD_TOKENS, Head
from kiln.core.quantization.fidelity.matrix import group_scales
from kiln.core.quantization.fidelity.texts import Text, in_batches
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme


@dataclass(frozen=True)
class Fp8Matrix:
    weight: Tensor  # float32 [N, K], with its scale applied
    input_scale: float | None
    limit: float

    def __call__(self, inputs: Tensor) -> Tensor:
        return through_fp8(inputs, self.input_scale, self.limit) @ self.weight.T


class Fp8Model:
    """The weights and activations of a bundle. Its KV cache is left as it is."""

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme, scales: Scales, overrides: Mapping[str, Tensor] | None = None
    ) -> None:
        self.groups = {group.node: group for group in fused_groups(checkpoint, scheme)}
        self._limit = scheme.device.fp8_max
        self._tensors = ChainMap(overrides or {}, scales.tensors)  # type: ignore[arg-type]  # it is only read

    def holds_experts(self, experts: Experts | None) -> bool:
        return experts is not None and f"{experts.node}.w2_list.0" in self.groups

    def matrix(self, node: str, device: torch.device) -> Fp8Matrix:
        group = self.groups[node]
        scale, input_scale = group_scales(group, self._tensors)
        names = [f"{member}.weight" for member in group.members]
        if names[0] in self._tensors:
            weight = (torch.cat([self._tensors[name].float() for name in names]) * scale).to(device)
        else:
            weight = through_fp8(group.read().to(device), scale.to(device), self._limit)
        return Fp8Matrix(weight, input_scale, self._limit)

    def experts(
        self, experts: Experts, activation: Callable[[Tensor], Tensor], device: torch.device
    ) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """A function like `RoutedExperts`."""
        lists = ("w13_list", "w2_list")
        pairs = [
            [self.matrix(f"{experts.node}.{name}.{expert}", device) for name in lists]
            for expert in range(experts.count)
        ]

        def mix(hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
            output, chosen = torch.zeros_like(hidden, dtype=torch.float32), chosen.cpu()
            for expert, (gate_up, down) in enumerate(pairs):
                tokens, choices = (chosen == expert).nonzero().to(device).unbind(1)
                gate, up = gate_up(hidden[tokens]).chunk(2, dim=-1)
                output.index_add_(0, tokens, down(activation(gate) * up) * shares[tokens, choices][:, None])
            return output.to(hidden.dtype)

        return mix

    def convert(self, layer: Layer, module: nn.Module, device: torch.device) -> None:
        """Turn a loaded layer of the original into the bundle's."""
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1 and f"{layer.name}.{name}" in self._tensors:
                parameter.data = self._tensors[f"{layer.name}.{name}"].to(device, parameter.dtype)
        for linear in (linear for linear in layer.linears if linear.node in self.groups):
            fused = self.matrix(linear.node, device)
            for member, rows in zip(
                linear.members, fused.weight.split(list(self.groups[linear.node].rows)), strict=True
            ):
                part: Any = module.get_submodule(member.removeprefix(f"{layer.name}."))
                part.forward = partial(_with_bias, replace(fused, weight=rows), part.bias)
        if layer.experts and self.holds_experts(layer.experts):
            routed: Any = module.get_submodule(f"{layer.experts.names.module}.experts")
            routed.forward = self.experts(layer.experts, routed.activation, device)


@torch.no_grad()
def last_hidden(model: LayerwiseModel, texts: Sequence[Text], fp8: Fp8Model | None = None) -> Tensor:
    """[tokens, hidden], of the original or of `fp8`."""
    embedded = [model.embed(batch) for batch in in_batches(texts)]
    for index, layer in enumerate(model.checkpoint.architecture.layers):
        module = model.load_layer(index)
        if fp8:
            fp8.convert(layer, module, model.device)
        embedded = [(batch, model.run_layer(module, index, batch, hidden)) for batch, hidden in embedded]
    return torch.cat([hidden[0] for _, hidden in embedded])


@torch.no_grad()
def token_divergences(model: LayerwiseModel, original: Tensor, candidates: Sequence[Tensor]) -> Tensor:
    """[candidates, tokens]: KL(original || candidate) in nats, from the results of `last_hidden`."""
    head, columns = Head(model), []
    for start in range(0, len(original), HEAD_TOKENS):
        here = slice(start, start + HEAD_TOKENS)
        expected = head.logits(original[here]).log_softmax(-1)
        likelihood = expected.exp()
        gaps = (expected - head.logits(candidate[here]).log_softmax(-1) for candidate in candidates)
        columns.append(torch.stack([gap.mul_(likelihood).sum(-1) for gap in gaps]))
    return torch.cat(columns, 1).cpu()


def _with_bias(matrix: Fp8Matrix, bias: Tensor | None, inputs: Tensor) -> Tensor:
    outputs = matrix(inputs)
    return (outputs if bias is None else outputs + bias).to(inputs.dtype)
