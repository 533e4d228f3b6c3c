"""The tensors of a V4 or V4.1 checkpoint under their published names, checked against its config from headers alone."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from kiln.core.checkpoint.deepseek.buckets import bucket_sizes
from kiln.core.checkpoint.deepseek.config import V4Config
from kiln.core.checkpoint.deepseek.names import (
    LOOKUP_TABLE,
    ROUTED_EXPERT,
    Shape,
    model_shapes,
    published_name,
    scale_of,
)
from kiln.core.checkpoint.tensors import TORCH_DTYPES, TensorFiles, TensorInfo, map_rows
from kiln.core.errors import InputError
from kiln.kernels.mxfp4 import GROUP

FP8 = "F8_E4M3"
EXPONENTS = ("F8_E8M0", "U8")
NIBBLES = ("I8", "U8")
FLOATS = ("BF16", "F16", "F32")
_STACKED = re.compile(r"(.+\.ffn\.experts)\.(gate_up|down)_proj(_scale_inv)?")  # as transformers holds them in memory


class TensorSource(Protocol):
    info: dict[str, TensorInfo]

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor: ...


class Catalog:
    def __init__(self, files: TensorFiles, config: V4Config) -> None:
        self.folder, self.config = files.folder, config
        self.info: dict[str, TensorInfo] = {}
        for stored, found in files.info.items():
            for name, info in _unstacked(published_name(stored), _as_bytes(stored, found)):
                if self.info.setdefault(name, info) is not info:
                    raise InputError(f"{self.folder} holds {name} under two names. Fetch the checkpoint again.")
        shapes = model_shapes(config)
        check_names(self.info, shapes, self.folder)
        for name, shape in shapes.items():
            self._check_shape(name, shape)
        for name in self.info:
            self._check_scale(name)
        for layer, sizes in bucket_sizes(config).items():
            self._expect(
                f"layers.{layer}.engram.embed.weight",
                sum(sizes) <= shapes[f"layers.{layer}.engram.embed.weight"][0],
                f"{sum(sizes)} rows or more",
            )

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        rows = map_rows(self.folder, self.info[name], start, stop)
        return rows.view(torch.uint8) if self.is_mxfp4(name) else rows

    def is_mxfp4(self, name: str) -> bool:
        return name.endswith(".weight") and self.info[name].dtype in NIBBLES and bool(ROUTED_EXPERT.fullmatch(name))

    def is_block_fp8(self, name: str) -> bool:
        is_fp8 = name.endswith(".weight") and name in self.info and self.info[name].dtype == FP8
        return is_fp8 and scale_of(name) in self.info and not LOOKUP_TABLE.fullmatch(name)

    def _check_shape(self, name: str, shape: Shape) -> None:
        info = self.info[name]
        if self.is_mxfp4(name):
            self._expect(
                name, shape[1] % GROUP == 0 and info.shape == (shape[0], shape[1] // 2), f"{list(shape)} in MXFP4"
            )
            return
        if name.endswith("tid2eid"):
            dtypes: tuple[str, ...] = ("I32", "I64")
        elif LOOKUP_TABLE.fullmatch(name):
            dtypes = (FP8,)
        else:
            dtypes = (*FLOATS, FP8) if name.endswith(".weight") and len(shape) == 2 and "." in name[:-7] else FLOATS
        self._expect(name, info.shape == shape and info.dtype in dtypes, f"{list(shape)} in {' or '.join(dtypes)}")
        if info.dtype == FP8:
            check_names(self.info, [scale_of(name)], self.folder)
        if name.endswith("tid2eid"):
            least, most = self.rows(name).aminmax()
            count = self.config.n_routed_experts
            self._expect(name, bool(least >= 0 and most < count), f"a table of experts 0 to {count - 1}")

    def _check_scale(self, name: str) -> None:
        """Check the scales of a quantized matrix, in draft layers too."""
        shape, dtypes = self.info[name].shape, EXPONENTS
        if self.is_mxfp4(name):
            check_names(self.info, [scale_of(name)], self.folder)
            cell = (1, GROUP // 2)
        elif self.is_block_fp8(name):
            cell, dtypes = self.config.weight_block_size, (*EXPONENTS, *FLOATS)  # type: ignore[assignment]
        elif name.endswith(".weight") and LOOKUP_TABLE.fullmatch(name):
            check_names(self.info, [scale_of(name)], self.folder)
            cell = (1, GROUP)
        else:
            return
        self._expect(name, len(shape) == 2 and all(shape), "a matrix")
        grid, scale = (-(-shape[0] // cell[0]), -(-shape[1] // cell[1])), self.info[scale_of(name)]
        self._expect(scale_of(name), scale.shape == grid and scale.dtype in dtypes, f"{list(grid)} in {dtypes[0]}")

    def _expect(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            info = self.info[name]
            raise InputError(
                f"{name} is {info.dtype} {list(info.shape)}, but config.json implies {expected}. "
                f"The config and the weights in {self.folder} must come from the same model."
            )


def check_names(found: Collection[str], needed: Collection[str], folder: Path) -> None:
    for name in needed:
        if name not in found:
            raise InputError(f"{folder} lacks the tensor {name}, which its config.json implies. Fetch it again.")


def check_index(stored: Collection[str], config: V4Config, folder: Path) -> None:
    """Check that an index names every tensor, before the weights arrive."""
    found = {published_name(name) for name in stored}
    stacked = any(map(_STACKED.fullmatch, found))
    check_names(
        found, [name for name in model_shapes(config) if not (stacked and ROUTED_EXPERT.fullmatch(name))], folder
    )


def _as_bytes(name: str, info: TensorInfo) -> TensorInfo:
    if info.dtype == "F4" and info.shape:  # the header counts values, not bytes
        return replace(info, dtype="U8", shape=(*info.shape[:-1], info.shape[-1] // 2))
    if info.dtype not in TORCH_DTYPES:
        raise InputError(f"{name} is stored as {info.dtype}, which Kiln cannot read. Give the published checkpoint.")
    return info


def _unstacked(name: str, info: TensorInfo) -> Iterator[tuple[str, TensorInfo]]:
    match = _STACKED.fullmatch(name) if "_proj" in name else None
    parts = ("w1", "w3") if match and match[2] == "gate_up" else ("w2",)
    if not match or len(info.shape) != 3 or not info.nbytes or info.shape[1] % len(parts):
        yield name, info
        return
    matrices = [f"{match[1]}.{expert}.{part}" for expert in range(info.shape[0]) for part in parts]
    size, shape = info.nbytes // len(matrices), (info.shape[1] // len(parts), info.shape[2])
    for place, matrix in enumerate(matrices):
        leaf = "scale" if match[3] else "weight"
        yield f"{matrix}.{leaf}", replace(info, shape=shape, offset=info.offset + place * size, nbytes=size)
