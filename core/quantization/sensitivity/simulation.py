"""A bundle's arithmetic in plain torch: what its matrices compute, and how far that moves the model's output."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.models.architecture import Layer
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.grid import through_fp8
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.sensitivity.logits import HEAD_TOKENS, Head
from kiln.core.quantization.tuning.matrix import group_scales
from kiln.core.quantization.tuning.texts import Text, in_batches

Twin = Callable[..., Tensor]  # takes a module's arguments, and gives float32


@dataclass(frozen=True)
class Fp8Matrix:
    weight: Tensor  # float32 [N, K], with its scale applied
    input_scale: float | None
    limit: float
    bias: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        outputs = through_fp8(inputs, self.input_scale, self.limit) @ self.weight.T
        return outputs if self.bias is None else outputs + self.bias


class Fp8Model:
    """The weights and activations of a bundle. Its KV cache is left as it is."""

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme, scales: Scales, overrides: Mapping[str, Tensor] | None = None
    ) -> None:
        self._groups = {group.node: group for group in fused_groups(checkpoint, scheme)}
        self._limit = scheme.device.fp8_max
        self._tensors = ChainMap(overrides or {}, scales.tensors)  # type: ignore[arg-type]  # it is only read

    def twins(self, layer: Layer, module: nn.Module, device: torch.device) -> Iterator[tuple[str, nn.Module, Twin]]:
        """For each part of a loaded layer that becomes FP8: its vLLM node, the part, and the same in FP8."""
        for linear in (linear for linear in layer.linears if linear.node in self._groups):
            fused = self._matrix(linear.node, device)
            for member, rows in zip(
                linear.members, fused.weight.split(list(self._groups[linear.node].rows)), strict=True
            ):
                part: Any = module.get_submodule(member.removeprefix(f"{layer.name}."))
                yield linear.node, part, replace(fused, weight=rows, bias=part.bias)
        if (experts := layer.experts) and f"{experts.node}.w2_list.0" in self._groups:
            routed: Any = module.get_submodule(f"{experts.names.module}.experts")
            gate_ups, downs = (
                [self._matrix(f"{experts.node}.{matrices}.{expert}", device) for expert in range(experts.count)]
                for matrices in ("w13_list", "w2_list")
            )
            yield experts.node, routed, partial(_mix_experts, gate_ups, downs, routed.activation)

    def convert(self, layer: Layer, module: nn.Module, device: torch.device) -> None:
        """Turn a loaded layer of the original into the bundle's."""
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1 and f"{layer.name}.{name}" in self._tensors:
                parameter.data = self._tensors[f"{layer.name}.{name}"].to(device, parameter.dtype)
        for _, part, twin in self.twins(layer, module, device):
            part.forward = partial(_in_type_of_input, twin)

    def _matrix(self, node: str, device: torch.device) -> Fp8Matrix:
        group = self._groups[node]
        scale, input_scale = group_scales(group, self._tensors)
        names = [f"{member}.weight" for member in group.members]
        if names[0] in self._tensors:
            weight = (torch.cat([self._tensors[name].float() for name in names]) * scale).to(device)
        else:
            weight = through_fp8(group.read().to(device), scale.to(device), self._limit)
        return Fp8Matrix(weight, input_scale, self._limit)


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


def _mix_experts(
    gate_ups: list[Fp8Matrix], downs: list[Fp8Matrix], activation: Twin, hidden: Tensor, chosen: Tensor, shares: Tensor
) -> Tensor:
    output, chosen = torch.zeros_like(hidden, dtype=torch.float32), chosen.cpu()
    for expert, (gate_up, down) in enumerate(zip(gate_ups, downs, strict=True)):
        tokens, choices = (chosen == expert).nonzero().to(hidden.device).unbind(1)
        gate, up = gate_up(hidden[tokens]).chunk(2, dim=-1)
        output.index_add_(0, tokens, down(activation(gate) * up) * shares[tokens, choices][:, None])
    return output


def _in_type_of_input(twin: Twin, *arguments: Tensor) -> Tensor:
    return twin(*arguments).to(arguments[0].dtype)
