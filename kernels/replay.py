"""Run a function once, keep what it did to its buffers, and do that again without the Python in between.

The rules are those of a device graph. The function must read its changing inputs from tensors that stay where they
are, and must not branch on their values. Each replay overwrites the result of the one before.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kiln.kernels.launch import Step, recorded_steps

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty"}
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
_VALUE_SHAPED = {"nonzero", "masked_select", "unique", "_unique2", "bincount"}


@dataclass(frozen=True)
class Recording:
    result: Tensor
    steps: list[Step]
    obstacle: str | None  # the first torch operator that cannot be replayed

    def replay(self) -> Tensor:
        if self.obstacle:
            raise RuntimeError(f"this recording cannot be replayed: it calls {self.obstacle}")
        for step in self.steps:
            step()
        return self.result


def record(function: Callable[[], Tensor]) -> Recording:
    """Calls `function` for real, so the result is good even where there is an obstacle to replaying it."""
    watcher = _TorchWatcher()
    token = recorded_steps.set(watcher.steps)
    try:
        with watcher:
            result = function()
    finally:
        recorded_steps.reset(token)
    return Recording(result, watcher.steps, watcher.obstacle)


def run_as_step(step: Step) -> None:
    """Run work that changes only its own buffers. A recording keeps it whole, without looking inside."""
    if (steps := recorded_steps.get()) is None:
        step()
        return
    with _disable_current_modes():
        step()
    steps.append(step)


class _TorchWatcher(TorchDispatchMode):
    """Native operators add their own steps. This adds those of the torch operators between them."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.obstacle: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        name = func.overloadpacket.__name__
        outputs = list(_tensors(result))
        if func.namespace != "aten" or not outputs or name in _VALUE_SHAPED or _VALUE_DEPENDENT.intersection(func.tags):
            self.obstacle = self.obstacle or str(func)
        elif func._schema.is_mutable:
            self.steps.append(call)
        elif name not in _ALLOCATORS and not _storages(outputs) <= _storages(args):  # a view needs no step
            self.steps.append(partial(_recompute, call, outputs))
        return result


def _recompute(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    for output, fresh in zip(outputs, _tensors(call()), strict=True):
        output.copy_(fresh)


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _storages(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors(value)}
