"""Run texts through one layer, and keep what each of its matrices receives."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.errors import KilnError
from kiln.core.models.layers import Layer

# Every later token attends to a text's first, so an error there counts many times.
FIRST_TOKEN_WEIGHT = 16.0


@dataclass(frozen=True)
class Activations:
    """The input of one matrix, with how much each token counts."""

    values: Tensor  # [tokens, K], in BF16 as when serving
    emphasis: Tensor  # [tokens]

    def __len__(self) -> int:
        return len(self.values)

    def chunks(self, tokens: int = 2048) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.values.split(tokens), self.emphasis.split(tokens), strict=True))


def token_weights(values: Tensor, emphasis: Tensor) -> Tensor:
    """Each token's weight, [tokens, 1]. Errors count relative to its size, or a few huge tokens would decide all."""
    return (emphasis / (torch.linalg.vector_norm(values, dim=1).square() + 1e-12))[:, None]


class LayerInputs:
    """The inputs of a layer's matrices. Making it runs the layer, and replaces each of `hidden` with its output."""

    def __init__(
        self,
        layer: Layer,
        index: int,
        module: nn.Module,
        batches: Sequence[PackedBatch],
        hidden: list[Tensor],
        dtype: torch.dtype,
    ) -> None:
        self._parts: dict[Any, list[Tensor]] = defaultdict(list)
        with ExitStack() as hooks:
            for linear in (linear for linear in layer.linears if linear.kind != "router"):
                target = module.get_submodule(linear.module)
                hooks.enter_context(target.register_forward_pre_hook(partial(self._see_linear, linear.name)))
            if layer.experts:
                routed: Any = module.get_submodule(layer.experts.module)
                hooks.enter_context(routed.register_forward_pre_hook(self._see_routing))
                routed.observe = self._keep
                hooks.callback(setattr, routed, "observe", None)
            for position, batch in enumerate(batches):
                hidden[position] = LayerwiseModel.run_layer(module, index, batch, hidden[position].to(dtype)).bfloat16()
                if not hidden[position].float().sum().isfinite():
                    raise KilnError(
                        f"Tuning met NaN or infinity in the output of {layer.name}. "
                        "A model that does this in its original precision cannot be quantized."
                    )
        first = torch.tensor([place == 0 for batch in batches for length in batch.lengths for place in range(length)])
        self._emphasis = torch.where(first, FIRST_TOKEN_WEIGHT, 1.0).to(hidden[0].device)

    def of_linear(self, name: str) -> Activations:
        return Activations(self._joined(name), self._emphasis)

    def of_all_experts(self) -> Activations:
        return self.of_linear("experts")

    def of_expert(self, expert: int) -> tuple[Activations, Activations] | None:
        """The inputs of an expert's gate and up, and of its down. None if no token chose it."""
        if expert not in self._parts:
            return None
        tokens, choices = (self._joined("chosen").cpu() == expert).nonzero().to(self._emphasis.device).unbind(1)
        emphasis = self._emphasis[tokens] * self._joined("shares")[tokens, choices].square()
        return Activations(self._joined("experts")[tokens], emphasis), Activations(self._joined(expert), emphasis)

    def _see_linear(self, name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._keep(name, arguments[0].flatten(0, -2))

    def _see_routing(self, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._keep("experts", arguments[0])
        self._parts["chosen"].append(arguments[1])
        self._parts["shares"].append(arguments[2].float())

    def _keep(self, key: str | int, values: Tensor) -> None:
        self._parts[key].append(values.to(torch.bfloat16, copy=True))

    def _joined(self, key: str | int) -> Tensor:
        if len(self._parts[key]) > 1:
            self._parts[key] = [torch.cat(self._parts[key])]
        return self._parts[key][0]
