"""Tensors that are made from others as they are read: renamed, split, or merged with an adapter."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from kiln.core.checkpoint.tensors import TensorInfo, Tensors


class DerivedTensors(Tensors):
    """It begins as its source's tensors."""

    def __init__(self, source: Tensors) -> None:
        self.folder, self.files, self.info = source.folder, source.files, dict(source.info)
        self.is_changed = False
        self._makers: dict[str, Callable[[], Tensor]] = {name: partial(source.read, name) for name in source.info}

    def read(self, name: str) -> Tensor:
        self.describe(name)
        return self._makers[name]()

    def get(self, name: str) -> tuple[TensorInfo, Callable[[], Tensor]]:
        return self.describe(name), self._makers[name]

    def put(self, name: str, info: TensorInfo, make: Callable[[], Tensor]) -> None:
        self.info[name], self._makers[name], self.is_changed = info, make, True

    def pop(self, name: str) -> tuple[TensorInfo, Callable[[], Tensor]]:
        self.is_changed = True
        return self.info.pop(name), self._makers.pop(name)

    def copy(self, name: str, new_name: str) -> None:
        info, make = self.get(name)
        self.put(new_name, info, lambda: make().clone())
