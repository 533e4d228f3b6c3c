"""Run a function once, keep what it did to its buffers, and do that again without the Python in between.

The rules are those of a device graph. The function must read its changing inputs from tensors that stay where they
are, and must not branch on their values. Each replay overwrites the result of the one before.
"""

import math
import mmap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kiln.kernels.launch import Step, recorded_steps

Result = TypeVar("Result")

_ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty"}
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.inplace_view}
_VALUE_SHAPED = {"nonzero", "masked_select", "unique", "_unique2", "bincount"}
_CACHE_LINE = 64


@dataclass(frozen=True)
class Recording(Generic[Result]):
    result: Result
    steps: list[Step]
    obstacle: str | None  # the first torch operator that cannot be replayed

    def replay(self) -> Result:
        if self.obstacle:
            raise RuntimeError(f"this recording cannot be replayed: it calls {self.obstacle}")
        for step in self.steps:
            step()
        return self.result


def shared_workspace(size: int) -> mmap.mmap:
    """Memory for the temporaries of recordings that never run at the same time. Only the part in use is resident."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def record(function: Callable[[], Result], workspace: mmap.mmap | None = None) -> Recording[Result]:
    """Call `function` and record its steps. The result is good even where there is an obstacle to replaying it.

    With a `workspace`, running any other recording that shares it overwrites this one's result too.
    """
    watcher = _TorchWatcher(workspace)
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
    """Records the torch operators between the native ones, which add their own steps."""

    def __init__(self, workspace: mmap.mmap | None) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.obstacle: str | None = None
        self._workspace, self._used = workspace, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default:  # torch.tensor(...), which later steps may change in place
            func = torch.ops.aten.clone.default
        call = partial(func, *args, **(kwargs or {}))
        result = call()
        outputs = list(_tensors(result))
        if not outputs or _depends_on_values(func, args):
            self.obstacle = self.obstacle or str(func)
        elif func._schema.is_mutable:
            self.steps.append(call)
        elif func.overloadpacket.__name__ in _ALLOCATORS:
            return self._in_workspace(result)
        elif not _storages(outputs) <= _storages(args):  # a view needs no step
            if isinstance(result, Tensor):
                outputs = [result := self._in_workspace(result).copy_(result)]
            self.steps.append(partial(_recompute, call, outputs))
        return result

    def _in_workspace(self, like: Tensor) -> Tensor:
        """An empty tensor like this one, or this one where the workspace cannot hold it."""
        start, size = self._used, like.numel() * like.itemsize
        if not (self._workspace and like.is_cpu and like.is_contiguous() and 0 < size <= len(self._workspace) - start):
            return like
        self._used += math.ceil(size / _CACHE_LINE) * _CACHE_LINE
        return torch.frombuffer(self._workspace, dtype=like.dtype, count=like.numel(), offset=start).view(like.shape)


def _depends_on_values(func: Any, args: Any) -> bool:
    """Whether Python may have seen a value, or a shape that follows from one. A foreign operator may do anything."""
    name = func.overloadpacket.__name__
    if func.namespace != "aten" or name in _VALUE_SHAPED or _VALUE_DEPENDENT.intersection(func.tags):
        return True
    return name == "index" and any(index.dtype == torch.bool for index in _tensors(args[1]))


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
