"""Run transformers' own decoder layers with one layer's weights in memory at a time."""

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from kiln.core.calibration.attention import (
    MASKED,
    PACKED,
    PACKING,
    AttentionTensors,
    Packing,
    make_mask,
    packed_attention,
)
from kiln.core.calibration.experts import RoutedExperts, replace_experts
from kiln.core.checkpoint.finite import finite
from kiln.core.data.images import Pictured, load_processor
from kiln.core.errors import InputError
from kiln.core.models.blueprint import Blueprint
from kiln.core.models.checkpoint import Checkpoint
from kiln.kernels.attention import Rounding

HEAD_TOKENS = 256  # for `logits` at a time: each has a row as long as the vocabulary
# Experts differ in the first by less than BF16 can tell, and the others set how fast a recurrent state decays.
IN_FLOAT32 = ("e_score_correction_bias", "A_log", "dt_bias")


@dataclass(frozen=True)
class LayerCall:
    """What the model passes to one layer, beside the hidden states."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    added: Tensor | None  # to the hidden states before it, as Qwen3-VL adds an image's features


@dataclass(frozen=True)
class PackedBatch:
    """Samples packed into one sequence."""

    lengths: tuple[int, ...]  # of what is computed
    shared: tuple[int, ...]  # the tokens before that, which an earlier sample has
    calls: list[LayerCall]


class LayerwiseModel:
    """transformers' model without weights, from which one layer at a time is loaded and run."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, *, bf16: bool = False) -> None:
        """An accelerator always computes in BF16, and a CPU only with `bf16`."""
        self.checkpoint, self.device, architecture = checkpoint, device, checkpoint.architecture
        self.dtype = torch.float32 if device.type == "cpu" and not bf16 else torch.bfloat16
        for name in (PACKED, MASKED):
            transformers.AttentionInterface.register(name, packed_attention)
        transformers.AttentionMaskInterface.register(MASKED, make_mask)
        config = architecture.config_at(checkpoint.context)
        self._own = own = Blueprint(config)
        own.decoder.config._attn_implementation = PACKED if architecture.family.packs else MASKED
        self._stored, self._lock = architecture.blueprint.stored_name, threading.RLock()
        self._fill_buffers()
        self._empty_layers = list(own.layers)
        self._calls: list[LayerCall] = []
        self._first: Tensor | None = None  # the first layer's input
        self._last: Tensor | None = None  # what the last layer is to give
        for index, layer in enumerate(self._empty_layers):
            own.layers[index] = stand_in = copy.copy(layer)  # it has the attributes that the model asks a layer for
            stand_in.forward = partial(self._record, index)
        for child in own.decoder.children():
            if type(child) is type(own.embedding):
                child.register_forward_pre_hook(self._gather_rows)
                child.register_forward_hook(lambda table, *_: self._map_table(table))
                child.padding_idx = None
                self._map_table(child)
            elif child is not own.layers:
                self._load(child, own.paths[child])
        self.final_norm = own.final_norm

    def embed(self, samples: Sequence[Sequence[int]], shared: Sequence[int] = ()) -> tuple[PackedBatch, Tensor]:
        """Pack the samples, and return them with the first layer's input: [1, tokens, hidden].

        Their `shared_starts` are left out, if they are given.
        """
        # Else a recurrent state, a chunk or a position could pass from one sample to the next.
        assert len(samples) == 1 or self.checkpoint.architecture.family.packs
        spans = [range(*ends) for ends in zip(shared or [0] * len(samples), map(len, samples), strict=True)]
        tokens = torch.tensor([[one[at] for one, span in zip(samples, spans, strict=True) for at in span]])
        with self._lock:
            self._calls = []
            with suppress(_LayersDone):
                if isinstance(samples[0], Pictured):
                    self._whole(**self._with_pixels(samples[0]), use_cache=False)
                else:
                    positions = torch.tensor([[at for span in spans for at in span]]).to(self.device)
                    self._own.decoder(input_ids=tokens.to(self.device), position_ids=positions, use_cache=False)
            assert self._first is not None
            return PackedBatch(tuple(map(len, spans)), tuple(span.start for span in spans), self._calls), self._first

    def logits(self, hidden: Tensor) -> Tensor:
        """The last layer's output, [tokens, hidden] -> float32 [tokens, vocabulary], by the model's own code."""
        with self._lock:
            model, self._last = self._with_head, hidden[None]
            try:
                tokens = torch.zeros(1, len(hidden), dtype=torch.long).to(self.device)
                return model(input_ids=tokens, use_cache=False).logits[0].float()
            finally:
                self._last, self._calls = None, []

    def borrow_head(self, other: "LayerwiseModel") -> None:
        """Use the other's head if it is the same, since one can be larger than a layer."""
        ours, theirs = (one.checkpoint.tensors.read(one.checkpoint.head_weight) for one in (self, other))
        if ours.dtype == theirs.dtype and torch.equal(ours, theirs):
            self._head_weight = other._head_weight

    def load_layer(self, index: int) -> nn.Module:
        """A new module with the layer's weights. Dropping it frees them."""
        module = copy.deepcopy(self._empty_layers[index], self._shared([]))
        path, checkpoint = self._own.paths[self._empty_layers[index]], self.checkpoint
        if experts := checkpoint.architecture.layers[index].experts:
            gate_up, down = checkpoint.expert_gate_up, checkpoint.expert_down
            weights = [
                (gate_up(experts, expert).to(self.device), down(experts, expert).to(self.device))
                for expert in range(experts.count)
            ]
            names = (f"{path}.{experts.module}.{name}_bias" for name in ("gate_up_proj", "down_proj"))
            biases = (self._read(next(names)), self._read(next(names))) if experts.is_biased else None
            replace_experts(module, experts, weights, biases)
        return self._load(module, path)

    def replica(self, module: nn.Module) -> nn.Module:
        """A layer that shares `module`'s weights, and can take hooks of its own."""
        weights = [part.weights for part in module.modules() if isinstance(part, RoutedExperts)]
        return copy.deepcopy(module, self._shared([*module.parameters(), *module.buffers(), *weights]))

    @staticmethod
    def run_layer(
        module: nn.Module,
        index: int,
        batch: PackedBatch,
        hidden: Tensor,
        observe_attention: Callable[[AttentionTensors], None] | None = None,
        cache: Rounding | None = None,
    ) -> Tensor:
        call = batch.calls[index]
        PACKING.set(Packing(batch.lengths, batch.shared, observe_attention, cache))
        try:
            output = module(hidden if call.added is None else hidden + call.added, *call.arguments, **call.options)
        finally:
            PACKING.set(Packing(batch.lengths, batch.shared))  # an observer may hold the layer's weights
        return output[0] if isinstance(output, tuple) else output

    def _record(self, index: int, hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """Take a layer's place. It gives zeros, so that the next one gets only what the model adds between them."""
        self._first = self._first if index else hidden_states
        self._calls.append(LayerCall(arguments, options, hidden_states if index and hidden_states.any() else None))
        if index < len(self._empty_layers) - 1:
            return torch.zeros_like(hidden_states)
        if self._last is None:
            raise _LayersDone
        return self._last

    def _gather_rows(self, table: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        """Only the rows in use are cast: a whole table can be larger than a layer."""
        tokens, renumbered = arguments[0].cpu().unique(return_inverse=True)
        whole: Any = table.weight
        if tokens[-1] >= len(whole):
            raise InputError(
                f"The tokenizer gives token {int(tokens[-1])}, but the model has {len(whole)} embeddings. "
                "Resize the model's embeddings to its tokenizer, or remove that token from the data and the chat "
                "template."
            )
        rows = finite(whole[tokens], self._stored(f"{self._own.paths[table]}.weight")).to(self.device, self.dtype)
        table.weight = nn.Parameter(rows, requires_grad=False)
        return (renumbered.to(self.device),)

    def _map_table(self, table: nn.Module) -> None:
        whole = self.checkpoint.tensors.read(self._stored(f"{self._own.paths[table]}.weight"))
        table.weight = nn.Parameter(whole, requires_grad=False)

    @cached_property
    def _whole(self) -> Any:
        """The model with its towers."""
        for tower in self._own.towers():
            self._load(tower, self._own.paths[tower])
        return self._own.model

    @cached_property
    def _head_weight(self) -> Tensor:
        return self.checkpoint.tensors.read(self.checkpoint.head_weight).to(self.device, self.dtype)

    @cached_property
    def _with_head(self) -> Any:
        own = self._own
        own.head.weight = nn.Parameter(self._head_weight, requires_grad=False)
        if getattr(own.head, "bias", None) is not None:
            own.head.bias = nn.Parameter(self._read(f"{own.paths[own.head]}.bias"), requires_grad=False)
        return self._whole

    @cached_property
    def _processor(self) -> Any:
        return load_processor(self.checkpoint.folder)

    def _with_pixels(self, sample: Pictured) -> dict[str, Any]:
        def moved(value: Tensor) -> Tensor:
            return value.to(self.device, self.dtype if value.is_floating_point() else None)

        return {name: moved(value) for name, value in sample.inputs(self._processor).items()}

    def _shared(self, items: Iterable[Any]) -> dict[int, Any]:
        return {id(item): item for item in (self._own.decoder.config, *items)}

    def _read(self, path: str) -> Tensor:
        tensor = self.checkpoint.tensors.read(self._stored(path))
        if tensor.ndim == 1:  # matrices are checked where their maxima are taken
            finite(tensor, self._stored(path))
        dtype = torch.float32 if path.endswith(IN_FLOAT32) else self.dtype
        return tensor.to(self.device, dtype if tensor.is_floating_point() else None)

    def _load(self, module: nn.Module, path: str) -> nn.Module:
        state = {}
        for name, empty in module.state_dict().items():
            state[name] = tensor = self._read(f"{path}.{name}")
            if tensor.shape != empty.shape:
                stored = self._stored(f"{path}.{name}")
                raise InputError(
                    f"{stored} has shape {list(tensor.shape)}, but config.json implies {list(empty.shape)}."
                )
        module.load_state_dict(state, assign=True)
        return module.requires_grad_(False)

    def _fill_buffers(self) -> None:
        """Compute the rotary frequencies and embedding multipliers, which are not stored, as transformers does."""

        def fill(module: Any, owner: Any) -> None:
            owner = module if isinstance(module, transformers.PreTrainedModel) else owner
            for child in module.children():
                fill(child, owner)
            if buffers := dict(module.named_buffers(recurse=False)):
                for name, buffer in buffers.items():
                    dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
                    setattr(module, name, torch.empty_like(buffer, dtype=dtype, device=self.device))
                owner._init_weights(module)

        fill(self._own.model, None)


class _LayersDone(Exception):
    """Raised in place of the last layer, to spare the head."""
