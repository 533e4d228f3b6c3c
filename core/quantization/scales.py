"""Turn measured ranges and live weights into the scales that a bundle holds."""

import csv
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from kiln.core.checkpoint.finite import finite
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import InputError
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.numerics.tensor_scales import tensor_maxabs
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.ranges import ActivationRanges
from kiln.core.quantization.scheme import Scheme
from kiln.kernels.maxabs import column_maxabs

FORMAT_VERSION = 2
SCALES_FILE = "scales.safetensors"
TABLE_FILE = "scales.csv"
LARGEST_HEADROOM = 1e9


@dataclass(frozen=True)
class ScaleRow:
    """One scale, for people to read. For per-row weight scales, the largest."""

    module: str
    quantity: str  # input, weight, q, k or v
    maxabs: float
    scale: float
    headroom: float  # the largest value that fits, over maxabs; below 1, values clip


@dataclass
class Scales:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their names in the bundle
    rows: list[ScaleRow] = field(default_factory=list)

    def add_row(self, module: str, quantity: str, maxabs: float, scale: float, limit: float) -> None:
        headroom = min(scale * limit / maxabs, LARGEST_HEADROOM) if maxabs else LARGEST_HEADROOM
        self.rows.append(ScaleRow(module, quantity, maxabs, scale, headroom))

    def renamed_rows(self, names: Mapping[str, str]) -> list[ScaleRow]:
        return [replace(row, module=names.get(row.module, row.module)) for row in self.rows]

    def save(self, folder: Path, labels: Mapping[str, str] = {}) -> None:
        """Write the tensors, and a table for people that shows each module by its label."""
        header = {"format_version": FORMAT_VERSION, "rows": [asdict(row) for row in self.rows]}
        save_tensors(self.tensors, folder / SCALES_FILE, {"kiln": json.dumps(header)})
        with (folder / TABLE_FILE).open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, [column.name for column in fields(ScaleRow)])
            table.writeheader()
            table.writerows(map(asdict, self.renamed_rows(labels)))


def load_scales(folder: Path, version_1_names: Mapping[str, str] = {}) -> Scales:
    """Read what `save` wrote. Version 1 named modules as vLLM does, and `version_1_names` gives Kiln's for those."""
    with safe_open(folder / SCALES_FILE, framework="pt") as file:
        header = json.loads(file.metadata()["kiln"])
        check_format_version(header["format_version"], FORMAT_VERSION, folder / SCALES_FILE)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  (not a dict)
    scales = Scales(tensors, [ScaleRow(**row) for row in header["rows"]])
    return Scales(tensors, scales.renamed_rows(version_1_names)) if header["format_version"] == 1 else scales


def compute_scales(
    checkpoint: Checkpoint, scheme: Scheme, ranges: ActivationRanges, progress: Progress = no_progress
) -> Scales:
    scales, method, device = Scales(), scheme.method, scheme.device

    def activation(module: str, quantity: str) -> Tensor:
        maxabs = ranges.peaks[module, quantity]
        scale = method.activation_scale(maxabs, device)
        scales.add_row(module, quantity, maxabs, scale, device.fp8_max)
        return torch.tensor([scale])

    groups = [group for group in fused_groups(checkpoint, scheme) if group.format.has_scale_table]
    for done, group in enumerate(groups):
        progress(done, len(groups), "matrices")
        weight = group.read()
        by_column = finite(column_maxabs(weight), " or ".join(f"{member}.weight" for member in group.members))
        maxabs = tensor_maxabs(by_column)
        weight_scale = method.weight_scale(weight if method.per_row or method.search else by_column, device)
        scales.add_row(group.name, "weight", maxabs, float(weight_scale.max()), device.fp8_max)
        parts = weight_scale.split(list(group.rows)) if method.per_row else [weight_scale] * len(group.members)
        scales.tensors |= {
            f"{name}.weight_scale": part.clone() for name, part in zip(group.members, parts, strict=True)
        }
        if not method.dynamic:
            input_scale = activation(group.name, "input")
            scales.tensors |= {f"{name}.input_scale": input_scale.clone() for name in group.members}

    if scheme.kv_cache == "fp8":
        for attention in (layer.attention for layer in checkpoint.architecture.attention_layers):
            if (attention, "q") not in ranges.peaks:
                raise InputError(f"The recordings lack the range of q in {attention}. Set kv_cache to bf16.")
            scales.tensors |= {f"{attention}.{quantity}_scale": activation(attention, quantity) for quantity in "qkv"}
    return scales
