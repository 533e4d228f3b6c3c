"""Turn measured ranges and live weights into the scales that a bundle holds."""

import csv
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from kiln.core.checkpoint.finite import finite
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import InputError
from kiln.core.inc.nodes import FUSED_ATTENTION, Nodes
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer
from kiln.core.numerics.tensor_scales import tensor_maxabs
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scheme import Scheme
from kiln.kernels.maxabs import column_maxabs

FORMAT_VERSION = 1
SCALES_FILE = "scales.safetensors"
TABLE_FILE = "scales.csv"


@dataclass(frozen=True)
class ScaleRow:
    """One scale, for people to read. For per-row weight scales, the largest."""

    module: str  # vLLM's name
    quantity: str  # input, weight, q, k or v
    maxabs: float
    scale: float
    headroom: float  # the largest value that fits, over maxabs; below 1, values clip


@dataclass
class Scales:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their names in the bundle
    rows: list[ScaleRow] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        header = {"format_version": FORMAT_VERSION, "rows": [asdict(row) for row in self.rows]}
        save_tensors(self.tensors, folder / SCALES_FILE, {"kiln": json.dumps(header)})
        with (folder / TABLE_FILE).open("w", newline="", encoding="utf-8") as file:
            table = csv.DictWriter(file, [column.name for column in fields(ScaleRow)])
            table.writeheader()
            table.writerows(map(asdict, self.rows))


def load_scales(folder: Path) -> Scales:
    with safe_open(folder / SCALES_FILE, framework="pt") as file:
        header = json.loads(file.metadata()["kiln"])
        check_format_version(header["format_version"], FORMAT_VERSION, folder / SCALES_FILE)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118  (not a dict)
    return Scales(tensors, [ScaleRow(**row) for row in header["rows"]])


def compute_scales(checkpoint: Checkpoint, scheme: Scheme, nodes: Nodes, progress: Progress = no_progress) -> Scales:
    """`nodes` describes the whole model, as one rank would record it."""
    scales, method, device = Scales(), scheme.method, scheme.device

    def note(module: str, quantity: str, maxabs: float, scale: float) -> None:
        headroom = min(scale * device.fp8_max / maxabs, 1e9) if maxabs else 1e9
        scales.rows.append(ScaleRow(module, quantity, maxabs, scale, headroom))

    def activation(module: str, quantity: str, maxabs: float) -> Tensor:
        scale = method.activation_scale(maxabs, device)
        note(module, quantity, maxabs, scale)
        return torch.tensor([scale])

    groups = fused_groups(checkpoint, scheme)
    for done, group in enumerate(groups):
        progress(done, len(groups), "matrices")
        weight = group.read()
        by_column = finite(column_maxabs(weight), " or ".join(f"{member}.weight" for member in group.members))
        maxabs = tensor_maxabs(by_column)
        weight_scale = method.weight_scale(weight if method.per_row or method.search else by_column, device)
        note(group.node, "weight", maxabs, float(weight_scale.max()))
        parts = weight_scale.split(list(group.rows)) if method.per_row else [weight_scale] * len(group.members)
        scales.tensors |= {
            f"{name}.weight_scale": part.clone() for name, part in zip(group.members, parts, strict=True)
        }
        if not method.dynamic:
            input_scale = activation(group.node, "input", group.input_maxabs(nodes))
            scales.tensors |= {f"{name}.input_scale": input_scale.clone() for name in group.members}

    if scheme.kv_cache == "fp8":
        for layer in checkpoint.architecture.layers:
            prefix = layer.attention_node
            if f"{prefix}.{FUSED_ATTENTION}" not in nodes:
                raise InputError(
                    f"The recordings lack {prefix}.{FUSED_ATTENTION}, which holds q. Set kv_cache to bf16."
                )
            for quantity, maxabs in zip("qkv", attention_ranges(layer, nodes), strict=True):
                scales.tensors[f"{layer.attention}.{quantity}_scale"] = activation(layer.attention, quantity, maxabs)
    return scales


def attention_ranges(layer: Layer, nodes: Nodes) -> tuple[float, ...]:
    """What the scales of q, k and v must hold."""
    q = nodes[f"{layer.attention_node}.{FUSED_ATTENTION}"].inputs[0]
    if layer.latent and (product := nodes.get(f"{layer.attention_node}.matmul_qk")):
        # Decoding has another query, which is recorded after the softmax's scaling. YaRN only makes that larger.
        q = max(q, product.inputs[0] * (layer.latent.plain + layer.latent.rotary) ** 0.5)
    return q, *(nodes[cache].inputs[0] for cache in layer.cache_nodes)
