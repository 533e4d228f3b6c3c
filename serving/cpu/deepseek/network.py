"""One pipeline stage of DeepSeek V4 or V4.1, on one rank."""

from typing import NamedTuple

import torch
from torch import Tensor

from kiln.serving.cpu.deepseek.attention import Attention
from kiln.serving.cpu.deepseek.engram import Engram
from kiln.serving.cpu.deepseek.experts import Experts
from kiln.serving.cpu.deepseek.state import Rows, Step
from kiln.serving.cpu.deepseek.streams import Mixer, collapse
from kiln.serving.cpu.deepseek.weights import Weights


class Residual(NamedTuple):
    """All that passes from layer to layer, and so from stage to stage."""

    streams: Tensor  # [T, streams, hidden]
    read: Tensor  # float32 [T, streams], from the block before. In V4.1 the next block reads with these, not its own.


class Layer:
    def __init__(self, weights: Weights, index: int, earlier: dict[int, Attention]) -> None:
        self._reads_late, self._all_reduce = weights.config.is_v41, weights.place.all_reduce
        self._engram = Engram(weights, index) if index in weights.config.engram_layer_ids else None
        self.attention = Attention(weights, index, earlier)
        self._blocks = [
            (Mixer(weights, f"layers.{index}.hc_{name}"), weights.norm(f"layers.{index}.{name}_norm"), block)
            for name, block in (("attn", self.attention.__call__), ("ffn", Experts(weights, index).__call__))
        ]
        self.state = self.attention.state + (self._engram.state if self._engram else [])

    def __call__(self, residual: Residual, step: Step) -> Residual:
        streams, read = residual
        if self._engram:
            streams = self._engram(streams, step)
        for mixer, norm, block in self._blocks:
            mix = mixer(streams)
            x = norm(collapse(streams, read if self._reads_late else mix.read))
            streams, read = mix.apply(streams, self._all_reduce(block(x, step))), mix.read
        return Residual(streams, read)


class Network:
    def __init__(self, weights: Weights) -> None:
        self.config, self._place, self._dtype = weights.config, weights.place, weights.dtype
        self.is_first, self.is_last = self._place.stage == 0, self._place.stage == self._place.pp - 1
        self._layers, attentions = [], dict[int, Attention]()
        for index in self.config.stage_layers(self._place.pp)[self._place.stage]:
            self._layers.append(Layer(weights, index, attentions))
            attentions[index] = self._layers[-1].attention
        self.state: list[Rows] = [rows for layer in self._layers for rows in layer.state]
        if self.is_first:
            self._embedding = weights.stored("embed.weight")
        if self.is_last:
            self._head_mixer = None if self.config.is_v41 else Mixer(weights, "hc_head")
            self._norm, self._head = weights.norm("norm"), weights.matrix("head")

    def embed(self, tokens: Tensor) -> Tensor:
        rows = tokens - self._place.rank * len(self._embedding)
        is_own = (rows >= 0) & (rows < len(self._embedding))
        return self._place.all_reduce(self._embedding[rows * is_own].to(self._dtype) * is_own[:, None])

    def run(self, step: Step, residual: Residual | None) -> Residual:
        """Run this stage's layers. `residual` comes from the stage before, if there is one."""
        if residual is None:
            streams = self.embed(step.tokens)[:, None].expand(-1, self.config.hc_mult, -1)
            residual = Residual(
                streams, torch.eye(1, self.config.hc_mult, dtype=torch.float32).expand(len(streams), -1)
            )
        for layer in self._layers:
            residual = layer(residual, step)
        return residual

    def hidden(self, residual: Residual) -> Tensor:
        streams, read = residual
        return self._norm(collapse(streams, self._head_mixer.read_weights(streams) if self._head_mixer else read))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._place.all_gather(self._head(hidden))
