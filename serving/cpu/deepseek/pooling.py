"""Summaries: every few tokens are pooled into one vector, which later tokens attend to once the window has passed."""

from typing import NamedTuple

import torch
from torch import Tensor

from kiln.serving.cpu.deepseek.state import Rows, Step
from kiln.serving.cpu.deepseek.weights import Weights


class Summaries(NamedTuple):
    """The summaries that a step completes."""

    values: Tensor  # [n, width], normed and not yet rotated
    requests: Tensor  # [n]
    rows: Tensor  # [n]: each one's number within its request
    positions: Tensor  # [n]: of its first token


class Pooler:
    def __init__(self, weights: Weights, prefix: str, ratio: int, width: int) -> None:
        self._ratio, self._width = ratio, width
        self._values, self._norm = weights.matrix(f"{prefix}.wkv"), weights.norm(f"{prefix}.norm")
        self._gates = weights.matrix(f"{prefix}.wgate") if f"{prefix}.wgate.weight" in weights else None
        self._bias = weights.float32(f"{prefix}.ape") if f"{prefix}.ape" in weights else None  # by place in the run
        # Where runs overlap, a token has two halves: the first counts in the next run's summary, the second in its own.
        self._overlaps = self._bias is not None and self._bias.shape[1] == 2 * width
        self.state = [Rows(f"{prefix}.tokens", 2 * width * (1 + self._overlaps), torch.float32)] if self._gates else []

    def __call__(self, x: Tensor, step: Step) -> Summaries:
        closes = (step.positions + 1) % self._ratio == 0
        requests, rows = step.requests[closes], step.positions[closes] // self._ratio
        values = self._values(x, torch.float32)
        if self._gates:
            gates = self._gates(x, torch.float32)
            gates = gates if self._bias is None else gates + self._bias[step.positions % self._ratio]
            self.state[0].write(step, step.requests, step.positions, torch.cat([values, gates], dim=1))
            values = self._pool(step, requests, rows)
        return Summaries(self._norm(values), requests, rows, rows * self._ratio)

    def _pool(self, step: Step, requests: Tensor, rows: Tensor) -> Tensor:
        ratio, width = self._ratio, self._width
        positions = rows[:, None] * ratio + torch.arange(-ratio * self._overlaps, ratio)
        values, gates = self.state[0].read(step, requests[:, None], positions.clamp(min=0)).chunk(2, dim=-1)
        if self._overlaps:
            values, gates = (
                torch.cat([part[:, :ratio, :width], part[:, ratio:, width:]], dim=1) for part in (values, gates)
            )
            gates[positions < 0] = -torch.inf
        return (values * gates.softmax(dim=1)).sum(dim=1)
