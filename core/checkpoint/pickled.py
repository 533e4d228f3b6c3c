"""Tensors in pytorch_model.bin, read by torch's loader for weights, which runs nothing that a file names."""

import zipfile
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.checkpoint.files import PICKLED_INDEX, read_weight_map, weight_files
from kiln.core.checkpoint.tensors import TensorFiles, TensorInfo, Tensors
from kiln.core.errors import InputError


def open_tensors(folder: Path, files: list[str] | None = None) -> Tensors:
    """A folder's weights, or those in these files, in either format."""
    chosen = files or weight_files(folder)
    if chosen and chosen[0].endswith(".bin"):
        return PickledTensors(folder, chosen, {} if files else read_weight_map(folder, PICKLED_INDEX))
    return TensorFiles(folder, files)


class PickledTensors(Tensors):
    def __init__(self, folder: Path, files: list[str], weight_map: dict[str, str]) -> None:
        self.folder, self._load = folder, lru_cache(maxsize=1)(_load)
        infos = {
            file: {name: TensorInfo.of(tensor, file) for name, tensor in self._load(folder / file).items()}
            for file in files
        }
        self._gather(infos, weight_map)

    def read(self, name: str) -> Tensor:
        # A copy, since tied tensors share their memory, and safetensors refuses that.
        return self._load(self.folder / self.describe(name).file)[name].detach().clone()


def _load(path: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle may raise anything
        raise InputError(
            f"{path} is cut short, a Git LFS pointer, or holds more than tensors, which Kiln does not load "
            f"({type(error).__name__}). Copy it again, or save the model with save_pretrained."
        ) from None
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise InputError(f"{path} holds something else than tensors by name. Save the model with save_pretrained.")
    return state
