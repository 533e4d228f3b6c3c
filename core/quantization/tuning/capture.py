"""Run texts through one layer, and keep what each of its matrices receives."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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

    def thinned(self, tokens: int) -> "Activations":
        """At most that many, from all over."""
        stride = -(-len(self) // tokens) | 1  # odd, or texts of one length would all give their first token
        return Activations(self.values[::stride], self.emphasis[::stride])

    def chunks(self, tokens: int = 2048) -> list[tuple[Tensor, Tensor]]:
        return list(zip(self.values.split(tokens), self.emphasis.split(tokens), strict=True))


def token_weights(values: Tensor, emphasis: Tensor) -> Tensor:
    """Each token's weight, [tokens, 1]. Errors count relative to its size, or a few huge tokens would decide all."""
    return (emphasis / (torch.linalg.vector_norm(values, dim=1).square() + 1e-12))[:, None]


def layer_output(model: LayerwiseModel, index: int, module: nn.Module, batch: PackedBatch, hidden: Tensor) -> Tensor:
    output = model.run_layer(module, index, batch, hidden.to(model.dtype)).bfloat16()
    if not output.sum(dtype=torch.float32).isfinite():
        raise KilnError(
            f"Tuning met NaN or infinity in the output of {model.checkpoint.architecture.layers[index].name}. "
            "A model that does this in its original precision cannot be quantized."
        )
    return output


class LayerInputs:
    """The inputs of a layer's matrices. Capture every batch, `join` them, and then read."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._parts: dict[str | int, list[Tensor]] = defaultdict(list)
        self._whole: dict[str | int, Tensor] = {}

    @contextmanager
    def capturing(self, module: nn.Module, batch: PackedBatch) -> Iterator[None]:
        with ExitStack() as hooks:
            for linear in (linear for linear in self._layer.linears if linear.kind != "router"):
                target = module.get_submodule(linear.module)
                hooks.enter_context(target.register_forward_pre_hook(partial(self._see_linear, linear.name)))
            if self._layer.experts:
                routed: Any = module.get_submodule(self._layer.experts.module)
                hooks.enter_context(routed.register_forward_pre_hook(self._see_routing))
                routed.observe = self._keep
                hooks.callback(setattr, routed, "observe", None)
            yield
        spans = zip(batch.shared, batch.lengths, strict=True)
        first = torch.tensor([shared + place == 0 for shared, length in spans for place in range(length)])
        self._parts["emphasis"].append(torch.where(first, FIRST_TOKEN_WEIGHT, 1.0).to(next(module.parameters()).device))

    def join(self) -> None:
        for key in list(self._parts):  # one at a time, since each is held twice meanwhile
            self._whole[key] = torch.cat(self._parts.pop(key))

    def of_linear(self, name: str) -> Activations:
        return Activations(self._whole[name], self._whole["emphasis"])

    def of_all_experts(self) -> Activations:
        return self.of_linear("experts")

    def of_expert(self, expert: int) -> tuple[Activations, Activations] | None:
        """The inputs of an expert's gate and up, and of its down. None if no token chose it."""
        if expert not in (whole := self._whole):
            return None
        tokens, choices = (whole["chosen"] == expert).nonzero().to(whole["emphasis"].device).unbind(1)
        emphasis = whole["emphasis"][tokens] * whole["shares"][tokens, choices].square()
        return Activations(whole["experts"][tokens], emphasis), Activations(whole[expert], emphasis)

    def _see_linear(self, name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._keep(name, arguments[0].flatten(0, -2))

    def _see_routing(self, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._keep("experts", arguments[0])
        self._parts["chosen"].append(arguments[1].cpu())
        self._parts["shares"].append(arguments[2].float())

    def _keep(self, key: str | int, values: Tensor) -> None:
        self._parts[key].append(values.to(torch.bfloat16, copy=True))
