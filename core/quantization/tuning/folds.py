"""Find where smoothing scales can be folded, by folding some into the layer and seeing that its output stays."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.models.layers import Layer, Linear
from kiln.core.quantization.tuning.norms import NormFolding

PROBE_TOKENS = 8
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # of what the layer adds to its input


@dataclass(frozen=True)
class Folds:
    norms: dict[str, tuple[str, nn.Module]]  # by linear: the stored weight of the norm that it alone reads, and that
    downs: frozenset[str]  # those whose input scales with the last rows of the linear before; or experts


def prove_folds(model: LayerwiseModel, layer: Layer, index: int, module: nn.Module, batch: PackedBatch) -> Folds:
    blueprint, generator = model.checkpoint.architecture.blueprint, torch.Generator().manual_seed(index)
    hidden = torch.randn(1, sum(batch.lengths), model.checkpoint.architecture.hidden, generator=generator)
    hidden = hidden.to(model.device, model.dtype)

    def run() -> Tensor:
        return model.run_layer(module, index, batch, hidden.clone()).float()

    expected, feeding = _feeding_norms(layer, module, run)

    def stays(linear: Linear, fold: Callable[[Tensor, ExitStack], None]) -> bool:
        scales = torch.exp2(torch.arange(linear.shape[1]) % 3 - 1.0).to(model.device, model.dtype)  # exact in BF16
        with ExitStack() as undo:
            fold(scales, undo)
            for part in map(module.get_submodule, linear.modules):
                undo.enter_context(part.register_forward_pre_hook(lambda _, inputs: inputs[0] / scales))
            return bool((run() - expected).norm() <= TOLERANCE[model.dtype] * (expected - hidden).norm())

    norms, downs = {}, set[str]()
    for before, linear in zip((None, *layer.linears), layer.linears, strict=False):
        if (path := feeding.get(linear.name)) and stays(linear, _into_norm(module.get_submodule(path))):
            stored = blueprint.stored_name(f"{blueprint.paths[blueprint.layers[index]]}.{path}.weight")
            norms[linear.name] = stored, module.get_submodule(path)
        # Smoothing attention's output would change what the KV cache holds.
        if before and linear.kind == "row" and len(before.spans) == 2 and linear not in layer.attention_linears:
            up = module.get_submodule(before.modules[-1])
            downs |= {linear.name} if up.bias is None and stays(linear, _into_last_rows(up)) else set()
    if (experts := layer.experts) and len(experts.first_rows) == 2:
        downs |= {experts.name} if _scales_with_up(module.get_submodule(experts.module)) else set()
    return Folds(norms, frozenset(downs))


def _scales_with_up(experts: Any) -> bool:
    """Whether an expert's inner values scale with its up projection. They do not where that is clamped."""
    first = torch.linspace(-100, 100, 64).roll(5)[None]
    doubled = torch.cat([first[:, :32], 2 * first[:, 32:]], 1)
    return bool(torch.allclose(experts.activation(doubled), 2 * experts.activation(first)))


def _feeding_norms(layer: Layer, module: nn.Module, run: Callable[[], Tensor]) -> tuple[Tensor, dict[str, str]]:
    """The layer's output, and for each linear that is given a norm's very output, the path of that norm."""
    outputs: dict[str, Tensor] = {}
    inputs: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for path, part in module.named_modules():
            if getattr(getattr(part, "weight", None), "ndim", 0) == 1:
                hooks.enter_context(part.register_forward_hook(lambda _, __, out, at=path: outputs.update({at: out})))
        for linear in (one for one in layer.linears if one.kind in ("column", "replicated") and not one.is_absorbed):
            part = module.get_submodule(linear.module)
            hooks.enter_context(
                part.register_forward_pre_hook(lambda _, got, at=linear.name: inputs.update({at: got[0]}))
            )
        result = run()
    norms = {output.data_ptr(): path for path, output in outputs.items()}
    return result, {name: norms[got.data_ptr()] for name, got in inputs.items() if got.data_ptr() in norms}


def _into_norm(norm: Any) -> Callable[[Tensor, ExitStack], None]:
    def fold(scales: Tensor, undo: ExitStack) -> None:
        undo.callback(setattr, norm.weight, "data", norm.weight.data)
        norm.weight.data = NormFolding(norm.weight.data.cpu(), norm).weight_with(scales).to(scales.device)

    return fold


def _into_last_rows(linear: nn.Module) -> Callable[[Tensor, ExitStack], None]:
    def fold(scales: Tensor, undo: ExitStack) -> None:
        def scaled(_: nn.Module, __: Any, output: Tensor) -> Tensor:
            return torch.cat([output[..., : -len(scales)], output[..., -len(scales) :] * scales], -1)

        undo.enter_context(linear.register_forward_hook(scaled))

    return fold
