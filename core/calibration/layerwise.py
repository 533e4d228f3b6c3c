"""Run transformers' own decoder layers with one layer's weights in memory at a time."""

import copy
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from kiln.core.calibration.attention import IMPLEMENTATION, AttentionTensors, Packing, packed_attention
from kiln.core.calibration.experts import RoutedExperts
from kiln.core.checkpoint.finite import finite
from kiln.core.errors import InputError
from kiln.core.models.architecture import EMBEDDING, FINAL_NORM
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer

SELECTION_BIAS = "e_score_correction_bias"  # DeepSeek V3's experts differ in it by less than BF16 can tell


@dataclass(frozen=True)
class PackedBatch:
    """Samples packed into one sequence, with the arguments that the model passes to each of its layers."""

    lengths: tuple[int, ...]
    layer_arguments: list[dict[str, Any]]


class _Recorder(nn.Module):
    """Takes a decoder layer's place, to learn what the model would give it."""

    def __init__(self, calls: list[tuple[Tensor, dict[str, Any]]], original: nn.Module) -> None:
        super().__init__()
        self.calls = calls
        self.attention_type = getattr(original, "attention_type", None)

    def forward(self, hidden: Tensor, **arguments: Any) -> Tensor:
        self.calls.append((hidden, arguments))
        return hidden


class LayerwiseModel:
    """transformers' model without weights, from which one layer at a time is loaded and run."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        # Most CPUs multiply BF16 far more slowly than float32; accelerators serve in BF16.
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        transformers.AttentionInterface.register(IMPLEMENTATION, packed_attention)
        with torch.device("meta"):
            self._model = transformers.AutoModel.from_config(
                checkpoint.architecture.config_at(checkpoint.context),
                attn_implementation=IMPLEMENTATION,
                trust_remote_code=False,
            ).eval()
        self._fill_buffers()
        self._embedding = threading.Lock()
        self._empty_layers = list(self._model.layers)
        self._calls: list[tuple[Tensor, dict[str, Any]]] = []
        self._model.layers = nn.ModuleList(_Recorder(self._calls, layer) for layer in self._empty_layers)
        self.final_norm = self._load(self._model.norm, lambda name: f"{FINAL_NORM}.{name}")
        self._model.norm = nn.Identity()
        self._model.embed_tokens.padding_idx = None

    def embed(self, samples: Sequence[Sequence[int]]) -> tuple[PackedBatch, Tensor]:
        """Pack the samples, and return them with the first layer's input: [1, tokens, hidden]."""
        tokens, renumbered = torch.tensor([token for sample in samples for token in sample]).unique(return_inverse=True)
        table = self.checkpoint.tensors.read(f"{EMBEDDING}.weight")
        if tokens[-1] >= len(table):
            raise InputError(
                f"The tokenizer gives token {int(tokens[-1])}, but the model has {len(table)} embeddings. "
                "Resize the model's embeddings to its tokenizer, or remove that token from the data and the chat "
                "template."
            )
        # Only the rows in use are cast: the whole table can be larger than a layer.
        rows = finite(table[tokens], f"{EMBEDDING}.weight").to(self.device, self.dtype)
        positions = torch.cat([torch.arange(len(sample)) for sample in samples])[None].to(self.device)
        with self._embedding:
            self._model.embed_tokens.weight = nn.Parameter(rows, requires_grad=False)
            self._calls.clear()
            self._model(input_ids=renumbered[None].to(self.device), position_ids=positions, use_cache=False)
            return PackedBatch(tuple(map(len, samples)), [arguments for _, arguments in self._calls]), self._calls[0][0]

    def load_layer(self, index: int) -> nn.Module:
        """A new module with the layer's weights. Dropping it frees them."""
        layer = self.checkpoint.architecture.layers[index]
        module = copy.deepcopy(self._empty_layers[index], {id(self._model.config): self._model.config})
        if experts := layer.experts:
            block = module.get_submodule(experts.names.module)
            if not hasattr(block, "experts"):
                raise InputError(f"transformers {transformers.__version__} is too old for this MoE. Upgrade it.")
            gate_up, down = self.checkpoint.expert_gate_up, self.checkpoint.expert_down
            weights = [
                (gate_up(experts, expert).to(self.device), down(experts, expert).to(self.device))
                for expert in range(experts.count)
            ]
            block.experts = RoutedExperts(weights, block.experts.act_fn)
        return self._load(module, lambda name: _stored_name(layer, name))

    def replica(self, module: nn.Module) -> nn.Module:
        """A layer that shares `module`'s weights, and can take hooks of its own."""
        shared = [self._model.config, *module.parameters(), *module.buffers()]
        shared += [part.weights for part in module.modules() if isinstance(part, RoutedExperts)]
        return copy.deepcopy(module, {id(item): item for item in shared})

    @staticmethod
    def run_layer(
        module: nn.Module,
        index: int,
        batch: PackedBatch,
        hidden: Tensor,
        observe_attention: Callable[[AttentionTensors], None] | None = None,
    ) -> Tensor:
        return module(hidden, packing=Packing(batch.lengths, observe_attention), **batch.layer_arguments[index])

    def _load(self, module: nn.Module, stored_name: Callable[[str], str]) -> nn.Module:
        state = {}
        for name, empty in module.state_dict().items():
            tensor = self.checkpoint.tensors.read(stored_name(name))
            if tensor.shape != empty.shape:
                raise InputError(
                    f"{stored_name(name)} has shape {list(tensor.shape)}, but config.json implies {list(empty.shape)}."
                )
            if tensor.ndim == 1:  # matrices are checked where their maxima are taken
                finite(tensor, stored_name(name))
            state[name] = tensor.to(self.device, torch.float32 if name.endswith(SELECTION_BIAS) else self.dtype)
        module.load_state_dict(state, assign=True)
        return module.requires_grad_(False)

    def _fill_buffers(self) -> None:
        """Compute the rotary frequencies and embedding multipliers, which are not stored, as transformers does."""
        for module in self._model.modules():
            if buffers := dict(module.named_buffers(recurse=False)):
                for name, buffer in buffers.items():
                    setattr(module, name, torch.empty_like(buffer, dtype=torch.float32, device=self.device))
                self._model._init_weights(module)


def _stored_name(layer: Layer, parameter: str) -> str:
    """The checkpoint's name for a parameter: transformers renames parts of some sparse blocks as it loads them."""
    for linear in layer.linears:
        if linear.kind == "router" and parameter == f"{linear.module}.weight":
            return f"{linear.members[0]}.weight"
    return f"{layer.name}.{parameter}"
