"""Read the tensors of a safetensors checkpoint one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from kiln.core.checkpoint.source import WEIGHTS_INDEX, read_json_object
from kiln.core.errors import InputError


@dataclass(frozen=True)
class TensorInfo:
    file: str
    dtype: str  # as safetensors spells it: BF16, F8_E4M3
    shape: tuple[int, ...]


class TensorFiles:
    """Opens a file for each read. Its pages leave the process's memory when the tensor is dropped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = _weight_files(folder)
        self.info: dict[str, TensorInfo] = {}
        for file in self.files:
            with self._open(file) as opened:
                for name in opened.keys():  # noqa: SIM118  (not a dict)
                    header = opened.get_slice(name)
                    self.info[name] = TensorInfo(file, header.get_dtype(), tuple(header.get_shape()))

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


def _weight_files(folder: Path) -> list[str]:
    if (folder / "model.safetensors").exists():
        return ["model.safetensors"]
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        raise InputError(
            f"{folder} has neither model.safetensors nor {WEIGHTS_INDEX}. Kiln does not load pickled weights "
            "(.bin, .pt); convert them with transformers' save_pretrained."
        )
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map. Restore the file from its source.")
    for file in weight_map.values():
        if not isinstance(file, str) or Path(file).name != file:
            raise InputError(f"{index} names {file!r}, which is not a file in its own folder. Fetch it again.")
    return sorted(set(weight_map.values()))
