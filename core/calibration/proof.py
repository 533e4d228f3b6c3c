"""Prove on a shrunken copy with random weights that the layer-by-layer pass computes what the whole model does."""

import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.blueprint import Blueprint, auto_class, parse_config
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer

LENGTHS = (80, 23)  # beyond a block of queries, and the shrunken windows
VOCABULARY, MOST_LAYERS, MOST_WEIGHTS = 512, 8, 500_000_000
TOLERANCE = 1e-3  # of the largest value
WINDOWS = ("sliding_window", "attention_chunk_size")
CAPS = dict.fromkeys(WINDOWS, 16) | {"intermediate_size": 256, "moe_intermediate_size": 64, "vocab_size": VOCABULARY}
CAPS |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 32) | {
    "vocab_size_per_layer_input": VOCABULARY
}


def prove_layerwise(architecture: Architecture) -> None:
    """Refuse a model for which it does not, naming what differs."""
    if not architecture.attention_layers:
        raise InputError(
            f"Kiln finds no attention made of linears in {architecture.model_type}, so it has none to round."
        )
    if difference := _difference(json.dumps(architecture.raw_config)):
        raise InputError(
            f"Kiln has not been tested on {architecture.model_type}, and could not prove that its layer-by-layer pass "
            f"computes this model: {difference} Use a model of a listed family."
        )


@lru_cache(maxsize=2)  # a run is planned twice
def _difference(raw_config: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        try:
            whole = _save_shrunken(Architecture(json.loads(raw_config)), Path(folder))
            samples = [torch.randint(VOCABULARY // 2, (length,)).tolist() for length in LENGTHS]
            return next(differences(whole, Checkpoint(Path(folder)), samples), None)
        except InputError as error:
            return str(error)
        except Exception as error:  # whatever a layer makes of being run alone
            return f"a shrunken copy fails with {error!r:.200}."


def differences(whole: Any, checkpoint: Checkpoint, samples: Sequence[list[int]]) -> Iterator[str]:
    """Where the pass over `checkpoint` departs from `whole`, which is transformers' model of it in float32."""
    model, architecture = LayerwiseModel(checkpoint, torch.device("cpu")), checkpoint.architecture
    layers, expected = whole.get_submodule(architecture.blueprint.paths[architecture.blueprint.layers]), list[Tensor]()
    for module in layers:
        module.register_forward_hook(
            lambda _, __, out: expected.append((out[0] if isinstance(out, tuple) else out) + 0)
        )
    for sample in samples:
        expected.clear()
        logits = whole(input_ids=torch.tensor([sample]), use_cache=False).logits[0]
        batch, hidden = model.embed([sample])
        for index, layer in enumerate(architecture.layers):
            module, inputs = model.load_layer(index), dict[str, Tensor]()
            _note_inputs(layer, module, inputs)
            attended: list[Any] = []
            hidden = model.run_layer(module, index, batch, hidden, attended.append)
            if len(attended) != bool(layer.attention):
                yield f"{layer.name} does not have the one attention that Kiln can observe."
            if not _is_close(hidden, expected[index]):
                yield f"the output of {layer.name} differs."
            for linear in layer.linears:
                if not all(path in inputs and inputs[path].equal(inputs[linear.module]) for path in linear.modules):
                    yield f"{linear.name} is not called, or its parts read different inputs."
        if not _is_close(model.logits(hidden[0]), logits):
            yield "the logits differ."


def _note_inputs(layer: Layer, module: nn.Module, inputs: dict[str, Tensor]) -> None:
    for path in (path for linear in layer.linears for path in linear.modules):
        part = module.get_submodule(path)
        part.register_forward_pre_hook(lambda _, given, at=path: inputs.update({at: given[0].clone()}))


def _is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= TOLERANCE * expected.abs().max())


def _save_shrunken(architecture: Architecture, folder: Path) -> Any:
    raw_config = _shrunken(architecture)
    config = parse_config(raw_config)
    if sum(weight.numel() for weight in Blueprint(config).model.parameters()) > MOST_WEIGHTS:
        raise InputError("its config cannot be shrunk enough to try it.")
    whole = auto_class(config).from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for weight in whole.parameters():  # each part must count: a norm starts as ones, and a bias as zeros
        if weight.ndim > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight += 0.2 * torch.randn_like(weight)
    saved = Architecture(raw_config).blueprint.as_saved(whole.state_dict())
    save_file({name: tensor.contiguous().clone() for name, tensor in saved.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(raw_config), encoding="utf-8")
    return whole


def _shrunken(architecture: Architecture) -> dict[str, Any]:
    """Fewer layers, heads, experts and tokens, and narrower MLPs. A head's size stays."""
    whole = parse_config(architecture.raw_config).to_dict()
    text, depth = whole.get("text_config") or whole, len(architecture.layers)
    kinds = [(layer.size, kind) for layer, kind in zip(architecture.layers, _layer_types(text, depth), strict=True)]
    kept = min(depth, max(MOST_LAYERS // 2, min(max(map(kinds.index, kinds)) + 1, MOST_LAYERS)))
    is_recurrent = any(layer.state_values for layer in architecture.layers)  # whose widths follow from the model's
    share = 1 if is_recurrent else math.gcd(architecture.heads, text.get("num_key_value_heads") or architecture.heads)
    share //= 2 if share % 2 == 0 else 1
    names = getattr(architecture.config, "attribute_map", {})

    def change(key: str, new: Any) -> None:
        if isinstance(text.get(stored := names.get(key, key)), int):
            text[stored] = new(text[stored])

    for key, value in text.items():
        if isinstance(value, list) and len(value) == depth:
            text[key] = value[:kept]
        elif key == "per_layer_config" and value:
            text[key] = {index: changes for index, changes in value.items() if int(index) < kept}
        elif key.endswith(("token_id", "token_index")) and isinstance(value, int):
            text[key] = min(value, VOCABULARY - 1)
    change("num_hidden_layers", lambda _: kept)
    for key in ("hidden_size", "num_attention_heads", "num_key_value_heads"):
        change(key, lambda size: size // share)
    for key, cap in CAPS.items():
        change(key, lambda size, cap=cap: min(size, cap))
    return dict(json.loads(json.dumps(whole, default=str)))


def _layer_types(text: dict[str, Any], depth: int) -> list[Any]:
    return list(text.get("layer_types") or [None] * depth)[:depth]
