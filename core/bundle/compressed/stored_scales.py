"""The scales that a bundle holds, read from its files, each beside the range that it must hold."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.bundle.manifest import Manifest
from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.models.architecture import Architecture
from kiln.core.numerics.devices import DEVICES
from kiln.core.quantization.ranges import Peaks
from kiln.core.quantization.scales import Scales


def activation_ranges(scales: Scales) -> Peaks:
    return {(row.module, row.quantity): row.maxabs for row in scales.rows if row.quantity != "weight"}


def read_stored_scales(bundle: Path, manifest: Manifest, ranges: Peaks) -> Scales:
    """Read each FP8 scale, and each weight's range. An activation's range is NaN unless `ranges` has it."""
    config, stored, scales = read_json_object(bundle / "config.json"), TensorFiles(bundle), Scales()
    block = config.pop("quantization_config")["config_groups"]["group_0"]["weights"].get("block_structure")
    architecture, limit = Architecture(config), DEVICES[manifest.target].fp8_max

    def note(module: str, quantity: str, names: list[str]) -> None:
        if not (found := {name: stored.read(name).clone() for name in names if name in stored.info}):
            return  # in BF16, or scaled for each token
        scales.tensors |= found
        scale, maxabs = max(float(part.max()) for part in found.values()), ranges.get((module, quantity), math.nan)
        if quantity == "weight":
            maxabs = max(_largest(stored.read(name.removesuffix("_scale")), found[name], block) for name in found)
        scales.add_row(module, quantity, maxabs, scale, limit)

    for matrix, members in (pair for pair in _matrices(architecture) if f"{pair[1][0]}.weight" in stored.info):
        for quantity in ("weight", "input"):
            note(matrix, quantity, [f"{member}.{quantity}_scale" for member in members])
    for layer in architecture.attention_layers:
        for quantity in "qkv":
            note(layer.attention, quantity, [f"{layer.attention}.{quantity}_scale"])
    return scales


def _matrices(architecture: Architecture) -> Iterator[tuple[str, tuple[str, ...]]]:
    yield from ((linear.name, linear.members) for layer in architecture.layers for linear in layer.linears)
    for experts in architecture.experts:
        for expert in range(experts.count):
            members = experts.members(expert)
            yield from zip(experts.matrices(expert), (members[:-1], members[-1:]), strict=True)


def _largest(weight: Tensor, scale: Tensor, block: list[int] | None) -> float:
    """An FP8 weight's largest magnitude. Codes without their sign are in the order of size, so none is dequantized."""
    codes = weight.view(torch.uint8) & 0x7F
    if block:
        codes = torch.stack([rows.amax(0) for rows in codes.split(block[0])])
    peaks = torch.stack([columns.amax(1) for columns in codes.split(block[1] if block else codes.shape[1], 1)], 1)
    return float((peaks.view(torch.float8_e4m3fn).float() * scale).max())
