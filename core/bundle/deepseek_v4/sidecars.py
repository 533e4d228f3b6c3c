"""V4.1's sidecars: copies of some matrices in FP8 with row scales, which the fork's default fast paths load."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kiln.core.bundle.deepseek_v4.gaudi_range import to_row_scales
from kiln.core.bundle.manifest import MANIFEST
from kiln.core.checkpoint.deepseek.names import scale_of
from kiln.core.checkpoint.deepseek.plan import Specs, rank_name
from kiln.core.checkpoint.deepseek.prepared import SIDECARS, Prepared, RankFile, StoredTensors, fork_fingerprint
from kiln.core.checkpoint.deepseek.shares import RankWeights, dequantize_blocks
from kiln.core.checkpoint.streamed_file import write_streamed
from kiln.core.disk.files import file_sha256, write_json
from kiln.core.disk.ledger import Ledger

ROWS_AT_ONCE = 512
PROJECTIONS = {
    "wo_a_fp8": ("attn.wo_a",),
    "attention_dense_fp8": ("attn.wq_b", "attn.wo_b"),
    "engram_fp8": ("engram.wkv",),
}
# The fork's loader compares these words, and those in `_recipe`, with its own.
_COMMON_RECIPE = {
    "version": 1,
    "source": "e4m3fn-ue8m0-block32",
    "format": "gaudi2-e4m3-bias7",
    "maximum": 240,
    "rounding": "nearest-even-then-flush-fp8-subnormal-canonical-zero",
    "weight_scale": "per-output-channel-minimum-covering-power-of-two-f32",
    "activation_scale": "block32-roundtrip-BF16-then-per-token-power-of-two-f32",
    "layout": "N-K-contiguous",
    "epilogue": "f32-product-times-weight-scale-times-activation-scale-to-bf16",
}


def sidecar_matrices(sidecar: str, specs: Specs) -> list[str]:
    """The weights of one stage that this sidecar holds again. Draft layers have none."""
    endings = tuple(f".{projection}.weight" for projection in PROJECTIONS[sidecar])
    return [name for name in specs if name.startswith("layers.") and name.endswith(endings) and scale_of(name) in specs]


def dequantized_rows(weights: RankWeights, name: str) -> Iterator[Tensor]:
    """A block FP8 matrix in float32, `ROWS_AT_ONCE` rows at a time."""
    codes, grid, block = weights.tensor(name), weights.tensor(scale_of(name)), weights.specs[scale_of(name)].block
    assert block, "the plan gives every FP8 matrix its block"
    for first in range(0, len(codes), ROWS_AT_ONCE):
        yield dequantize_blocks(codes[first : first + ROWS_AT_ONCE], grid, block, first)


def sidecar_matrix(file: StoredTensors, name: str) -> tuple[Tensor, Tensor]:
    """A weight's FP8 values [N, K], and its scales [N, 1]."""
    codes = file.tensor(name)
    codes = codes.mT.flatten(0, 1) if codes.ndim == 3 else codes
    return codes.view(torch.float8_e4m3fn), file.tensor(_row_scale_of(name)).view(-1, 1)


def write_sidecars(prepared: Prepared, ledger: Ledger) -> None:
    for sidecar in prepared.manifest["kiln"]["sidecars"]:
        folder, records = prepared.folder / SIDECARS / sidecar, {}
        places = [(stage, rank) for stage in range(prepared.pp) for rank in range(prepared.tp)]
        ranks = {rank_name(*place): prepared.rank(*place) for place in places}
        groups = prepared.config.o_groups // prepared.tp
        recipe = _recipe(sidecar, {name: spec for rank in ranks.values() for name, spec in rank.specs.items()}, groups)
        for name, rank in ranks.items():
            if matrices := sidecar_matrices(sidecar, rank.specs):
                path = folder / f"{name}.safetensors"
                metadata = {"quantization_fingerprint": fork_fingerprint(recipe), "source_rank": name}
                digest = _write_file(ledger, path, rank, matrices, groups if sidecar == "wo_a_fp8" else None, metadata)
                source = prepared.manifest["rank_files"][name]["sha256"]
                records[name] = {
                    "file": path.name,
                    "sha256": digest,
                    "bytes": path.stat().st_size,
                    "source_sha256": source,
                }
        manifest = {"version": 1, "quantization": recipe, "quantization_fingerprint": fork_fingerprint(recipe)}
        manifest |= {"source_manifest_sha256": file_sha256(prepared.folder / MANIFEST), "rank_files": records}
        write_json(folder / MANIFEST, manifest)


def _write_file(
    ledger: Ledger, path: Path, rank: RankFile, matrices: list[str], groups: int | None, metadata: dict[str, str]
) -> str:
    """Write one rank's sidecar. With `groups`, a matrix is stored as that many, each transposed."""
    entries: dict[str, tuple[str, tuple[int, ...]]] = {}
    for name in matrices:
        rows, columns = rank.specs[name].shape
        entries[name] = ("U8", (groups, columns, rows // groups) if groups else (rows, columns))
        entries[_row_scale_of(name)] = ("F32", (groups, 1, rows // groups) if groups else (1, rows))
    return write_streamed(ledger, path, entries, metadata, partial(_pieces, rank, groups))


def _pieces(rank: RankFile, groups: int | None, name: str) -> Iterator[Tensor]:
    converted = map(to_row_scales, dequantized_rows(rank, name.rpartition(".")[0] + ".weight"))
    if not name.endswith(".weight"):
        yield from (scales for _, scales in converted)
    elif groups:
        yield torch.cat([codes.view(torch.uint8) for codes, _ in converted]).unflatten(0, (groups, -1)).mT
    else:
        yield from (codes for codes, _ in converted)


def _row_scale_of(weight: str) -> str:
    return weight.removesuffix("weight") + "channel_scale"


def _recipe(sidecar: str, specs: Specs, groups: int) -> dict[str, Any]:
    matrices = sidecar_matrices(sidecar, specs)
    shapes = {name.split(".")[-2]: list(specs[name].shape) for name in matrices}
    if sidecar == "wo_a_fp8":
        layout = f"G{groups}-K{shapes['wo_a'][1]}-N{shapes['wo_a'][0] // groups}"
        return _COMMON_RECIPE | {
            "layout": layout,
            "activation_scale": "per-token-group-minimum-covering-power-of-two-f32",
        }
    if sidecar == "engram_fp8":
        layers = sorted(int(name.split(".")[1]) for name in matrices)
        return _COMMON_RECIPE | {"projection": "engram.wkv", "layers": layers, "shape": shapes["wkv"]}
    return _COMMON_RECIPE | {"projections": dict(sorted(shapes.items(), reverse=True))}
