"""Read the tensors of a safetensors checkpoint one at a time."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kiln.core.checkpoint.source import SINGLE_FILE, read_weight_map
from kiln.core.errors import InputError


@dataclass(frozen=True)
class TensorInfo:
    file: str
    dtype: str  # as safetensors spells it: BF16, F8_E4M3
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)  # BOOL has no number
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class TensorFiles:
    """Opens a file for each read. Its pages leave the process's memory when the tensor is dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        weight_map = read_weight_map(folder)
        self.files = sorted(set(weight_map.values())) or [SINGLE_FILE]
        self.info: dict[str, TensorInfo] = {}
        for file in self.files:
            with self._open(file) as opened:
                for name in opened.keys():  # noqa: SIM118  (not a dict)
                    header = opened.get_slice(name)
                    if name not in self.info or weight_map.get(name) == file:  # the index decides between two copies
                        self.info[name] = TensorInfo(file, header.get_dtype(), tuple(header.get_shape()))
        for name in sorted(weight_map.keys() - self.info.keys()):
            raise InputError(f"{folder / weight_map[name]} lacks {name}, which the index puts there. Fetch it again.")

    def describe(self, name: str) -> TensorInfo:
        if name not in self.info:
            raise InputError(f"{self.folder} lacks the tensor {name}, which its config.json implies. Fetch it again.")
        return self.info[name]

    def read(self, name: str) -> Tensor:
        with self._open(self.describe(name).file) as opened:
            return opened.get_tensor(name)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        info = self.describe(name)
        with self._open(info.file) as opened:
            return opened.get_slice(name)[start : min(stop, info.shape[0])]

    @contextmanager
    def _open(self, file: str) -> Iterator[Any]:
        try:
            with safe_open(self.folder / file, framework="pt") as opened:
                yield opened
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{self.folder / file} cannot be read as safetensors ({error}). "
                "It may be cut short, or a Git LFS pointer: fetch it again."
            ) from None
