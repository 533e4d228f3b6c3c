"""A block FP8 source's weights, carried into a bundle as they are but for the range of Gaudi 2."""

from functools import partial
from itertools import groupby
from pathlib import Path

from torch import Tensor

from kiln.core.bundle.conversion import ConversionReport, Difference
from kiln.core.bundle.deepseek_v4.gaudi_range import blocks_beyond_range, double_scales, halve_codes
from kiln.core.checkpoint.deepseek.shares import checked, widen_blocks
from kiln.core.checkpoint.fp8_source import WidenedTensors
from kiln.core.checkpoint.shard_writer import Piece
from kiln.core.choices import Target
from kiln.core.progress import Progress
from kiln.core.quantization.scheme import KEPT_BLOCK


def kept_pieces(tensors: WidenedTensors, target: Target) -> list[Piece]:
    """Draft layers' too."""
    pieces = []
    for name in tensors.fp8_weights:
        rows, columns = tensors.info[name].shape[-2:]
        blocks = -(-rows // KEPT_BLOCK[0]) * -(-columns // KEPT_BLOCK[1])
        pieces.append(Piece({f"{name}_scale": 4 * blocks, name: rows * columns}, partial(_kept, tensors, name, target)))
    return pieces


def unquantized_modules(tensors: WidenedTensors) -> list[str]:
    matrices = {name for name, info in tensors.info.items() if name.endswith(".weight") and len(info.shape) == 2}
    return [name.removesuffix(".weight") for name in sorted(matrices - set(tensors.fp8_weights))]


def write_changes(bundle: Path, tensors: WidenedTensors, target: Target, progress: Progress) -> None:
    report, names = ConversionReport(bundle), tensors.fp8_weights if target == "gaudi2" else []
    layers = [(layer, list(own)) for layer, own in groupby(names, lambda name: ".".join(name.split(".")[:3]))]
    for done, (layer, own) in enumerate(layers):
        progress(done, len(layers), "layers compared")
        report.add(layer, {name: _difference(tensors, name) for name in own})
    report.write("halved blocks" if names else "unchanged")


def _kept(tensors: WidenedTensors, name: str, target: Target) -> dict[str, Tensor]:
    codes, grid = tensors.blocks(name)
    checked(codes, name)  # halving would hide a NaN
    if target == "gaudi2":
        beyond = blocks_beyond_range(codes, KEPT_BLOCK)
        codes, grid = halve_codes(codes, beyond, KEPT_BLOCK), double_scales(grid, beyond)
    return {name: codes, f"{name}_scale": grid}


def _difference(tensors: WidenedTensors, name: str) -> Difference:
    before, after = widen_blocks(*tensors.blocks(name), KEPT_BLOCK), _kept(tensors, name, "gaudi2")
    difference = Difference(before.shape[1])
    difference.add(before, widen_blocks(after[name], after[f"{name}_scale"], KEPT_BLOCK))
    return difference
