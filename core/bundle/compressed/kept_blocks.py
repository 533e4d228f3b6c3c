"""The bundle kind that keeps a block FP8 source's weights as they are, but for the range of Gaudi 2."""

from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import cast

from torch import Tensor

from kiln.core.bundle.compressed.checkpoint_config import bundle_config, ignored_modules
from kiln.core.bundle.compressed.kind import CompressedTensors
from kiln.core.bundle.compressed.weights import write_weights
from kiln.core.bundle.conversion import REPORT_FILE, ConversionReport, Difference
from kiln.core.bundle.deepseek_v4.gaudi_range import blocks_beyond_range, double_scales, halve_codes
from kiln.core.bundle.kind import Contents, keys_that_round_anew
from kiln.core.checkpoint.deepseek.shares import checked, dequantize_blocks
from kiln.core.checkpoint.fp8_source import DequantizedTensors
from kiln.core.checkpoint.shard_writer import LazyTensors
from kiln.core.choices import Target
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.layers import Experts, Linear
from kiln.core.presets import PRESETS
from kiln.core.progress import Progress
from kiln.core.quantization.formats.fp8 import fp8_args
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Quantization, Serving

KEPT_BLOCK = (128, 128)  # the only one that vLLM's FP8 layers take


class KeptBlocks(CompressedTensors):
    def takes(self, architecture: Architecture, config: Quantization) -> bool:
        """Whether the source is one of DeepSeek's, whose blocks are made for dynamic activations, and may stay so."""
        is_published = architecture.source_block == KEPT_BLOCK and bool(architecture.latent)
        return is_published and PRESETS[config.preset].dynamic and not keys_that_round_anew(config)

    def scheme(self, config: Quantization, target: Target, architecture: Architecture) -> Scheme:
        return replace(super().scheme(config, target, architecture), modules=frozenset())

    def check_loads(self, scheme: Scheme, architecture: Architecture, serving: Serving) -> None:
        """Refuse ranks that would cut through a block: vLLM cuts a matrix only between them."""
        linears, experts = self._fp8_modules(scheme, architecture)
        widths = {span.size for linear in linears if linear.kind in ("column", "row") for span in linear.spans}
        widths |= {some.width for some in experts if not serving.expert_parallel}
        if serving.tp > 1 and (uneven := sorted(width for width in widths if width % (serving.tp * KEPT_BLOCK[0]))):
            raise InputError(
                f"{serving.tp} ranks would cut through the source's FP8 blocks, in a matrix {uneven[0]} wide. "
                "Use fewer ranks, or set scale_method to maxabs_pcs_pow2, which rounds the weights anew."
            )

    def needs_ranges(self, scheme: Scheme) -> bool:
        return scheme.kv_cache == "fp8"  # the only static scale

    def _fp8_modules(self, scheme: Scheme, architecture: Architecture) -> tuple[list[Linear], list[Experts]]:
        linears = [linear for layer in architecture.layers for linear in layer.linears if linear.kind != "router"]
        return linears, list(architecture.experts)

    def _write_weights(self, contents: Contents, ledger: Ledger, progress: Progress) -> None:
        checkpoint, scheme = contents.checkpoint, contents.scheme
        architecture, tensors = checkpoint.architecture, cast(DequantizedTensors, checkpoint.tensors)
        weights = fp8_args("block") | {"block_structure": list(KEPT_BLOCK)}
        inputs = fp8_args("group", dynamic=True) | {"group_size": KEPT_BLOCK[1]}
        ignore = ignored_modules(architecture, *self._fp8_modules(scheme, architecture)) + _unquantized_modules(tensors)
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        config = bundle_config(architecture, scheme, [group], ignore)
        entries = _kept_entries(tensors, scheme.target)
        write_weights(checkpoint, scheme, entries, contents.scales, contents.overrides, config, ledger, progress)
        _write_changes(ledger.folder, tensors, scheme.target, progress)

    def _describe_scales(self, scheme: Scheme) -> str:
        return f"the source's, by block (see `{REPORT_FILE}`)"


def _kept_entries(tensors: DequantizedTensors, target: Target) -> list[LazyTensors]:
    """Every FP8 weight with its scales, those of draft layers too."""
    entries = []
    for name in tensors.fp8_weights:
        rows, columns = tensors.info[name].shape[-2:]
        blocks = -(-rows // KEPT_BLOCK[0]) * -(-columns // KEPT_BLOCK[1])
        entries.append(
            LazyTensors({f"{name}_scale": 4 * blocks, name: rows * columns}, partial(_kept, tensors, name, target))
        )
    return entries


def _unquantized_modules(tensors: DequantizedTensors) -> list[str]:
    matrices = {name for name, info in tensors.info.items() if name.endswith(".weight") and len(info.shape) == 2}
    return [name.removesuffix(".weight") for name in sorted(matrices - set(tensors.fp8_weights))]


def _write_changes(bundle: Path, tensors: DequantizedTensors, target: Target, progress: Progress) -> None:
    report, names = ConversionReport(bundle), tensors.fp8_weights if target == "gaudi2" else []
    layers = [(layer, list(own)) for layer, own in groupby(names, lambda name: ".".join(name.split(".")[:3]))]
    for done, (layer, own) in enumerate(layers):
        progress(done, len(layers), "layers compared")
        report.add(layer, {name: _difference(tensors, name) for name in own})
    report.write("halved blocks" if names else "unchanged")


def _kept(tensors: DequantizedTensors, name: str, target: Target) -> dict[str, Tensor]:
    codes, grid = tensors.blocks(name)
    checked(codes, name)  # halving would hide a NaN
    if target == "gaudi2":
        beyond = blocks_beyond_range(codes, KEPT_BLOCK)
        codes, grid = halve_codes(codes, beyond, KEPT_BLOCK), double_scales(grid, beyond)
    return {name: codes, f"{name}_scale": grid}


def _difference(tensors: DequantizedTensors, name: str) -> Difference:
    before, after = dequantize_blocks(*tensors.blocks(name), KEPT_BLOCK), _kept(tensors, name, "gaudi2")
    difference = Difference(before.shape[1])
    difference.add(before, dequantize_blocks(after[name], after[f"{name}_scale"], KEPT_BLOCK))
    return difference
