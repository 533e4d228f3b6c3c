"""Hyper-connections: the residual is several streams, and each token decides how a block reads and writes them."""

from typing import NamedTuple

import torch
from torch import Tensor

from kiln.serving.cpu.deepseek.weights import Weights, unit_rms


class Mix(NamedTuple):
    """How a block reads and writes the streams, in float32."""

    read: Tensor  # [T, streams]: the weights of their sum, which is a block's input
    write: Tensor  # [T, streams]: of the block's output in each
    carry: Tensor  # [T, from, to]: of the old streams in the new; rows and columns sum to 1

    def apply(self, streams: Tensor, output: Tensor) -> Tensor:
        mixed = self.write[:, :, None] * output[:, None]
        for index in range(streams.shape[1]):
            mixed.addcmul_(self.carry[:, index, :, None], streams[:, index, None])
        return mixed.to(streams.dtype)


def collapse(streams: Tensor, read: Tensor) -> Tensor:
    """The streams' weighted sum: [T, streams, hidden] -> [T, hidden]."""
    return (read[:, :, None] * streams).sum(1).to(streams.dtype)


class Mixer:
    def __init__(self, weights: Weights, prefix: str) -> None:
        self._config = weights.config
        self._matrix, self._base, self._scale = (
            weights.float32(f"{prefix}_{part}") for part in ("fn", "base", "scale")
        )

    def read_weights(self, streams: Tensor) -> Tensor:
        """`Mix.read` alone, which is all that the mixer before V4's head has."""
        return torch.sigmoid(self._project(streams) * self._scale + self._base) + self._config.hc_eps

    def __call__(self, streams: Tensor) -> Mix:
        count, floor = self._config.hc_mult, self._config.hc_eps
        sizes = [count, count, count * count]
        parts = zip(self._project(streams).split(sizes, 1), self._scale, self._base.split(sizes), strict=True)
        read, write, carry = (part * scale + base for part, scale, base in parts)
        carry = carry.view(-1, count, count).softmax(-1) + floor
        for axis in (-2, *(-1, -2) * (self._config.hc_sinkhorn_iters - 1)):  # Sinkhorn's iteration
            carry = carry / (carry.sum(axis, keepdim=True) + floor)
        return Mix(read.sigmoid() + floor, 2 * write.sigmoid(), carry)

    def _project(self, streams: Tensor) -> Tensor:
        # One product for each token: a matrix product would sum in an order that depends on the batch.
        return torch.stack([self._matrix @ token for token in unit_rms(streams.flatten(1), self._config.rms_norm_eps)])
