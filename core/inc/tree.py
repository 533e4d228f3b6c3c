"""The folder that Intel's calibrate_model.sh leaves under `<out>/<model>/`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.core.choices import ScaleMethodName
from kiln.core.disk.files import write_json
from kiln.core.errors import KilnError
from kiln.core.inc.file_names import PREFIX, FileName
from kiln.core.inc.module_filter import ModuleFilter
from kiln.core.inc.nodes import BLOCK_MATMULS, Node, Nodes, leaf_name
from kiln.core.inc.reading import NodeFile, read_json
from kiln.core.inc.scale_nodes import derive_scales
from kiln.core.inc.writing import measurement_files, scale_files
from kiln.core.numerics.bfloat16 import BF16_MAX, round_to_bf16
from kiln.core.numerics.devices import DeviceProfile
from kiln.core.numerics.scale_methods import SCALE_METHODS

PROVENANCE_VERSION = 1


def quant_config_path(folder: Path, device: DeviceProfile) -> Path:
    return folder / f"maxabs_quant_{device.folder}.json"


def provenance_path(folder: Path, device: DeviceProfile) -> Path:
    """Kiln's note of how a tree was made. It is not in `<dev>/`, where Intel's scripts take all JSON for data."""
    return folder / f"kiln_provenance_{device.folder}.json"


def write_tree(
    folder: Path,
    *,
    final_folder: Path | None,
    worlds: Sequence[Sequence[Nodes]],
    modules: Sequence[Sequence[str]],
    device: DeviceProfile,
    scale_method: ScaleMethodName,
    module_filter: ModuleFilter,
    samples: int | None,
    provenance: dict[str, Any],
    runtime_options: Mapping[str, str | bool] | None = None,
) -> None:
    """Write both configs, the provenance, and each rank's files for each world size.

    `folder` is a scratch folder that the caller then moves to `final_folder`, where the configs point. With None they
    hold no absolute path, and point at `folder` as seen from the folder above it.
    `modules[i]` lists the selected modules of `worlds[i]`, called or not.
    """
    world_sizes = [len(ranks) for ranks in worlds]
    if len(set(world_sizes)) != len(world_sizes) or 0 in world_sizes:
        raise KilnError(f"Each world size can be written once and needs a rank, but got {world_sizes}.")
    method = SCALE_METHODS[scale_method]
    data_folder = folder / device.folder
    data_folder.mkdir(parents=True, exist_ok=True)
    for ranks, module_list in zip(worlds, modules, strict=True):
        for rank, measured in enumerate(ranks):
            nodes = {module: _loadable(module, node) for module, node in measured.items()}
            name = FileName(PREFIX, len(ranks), rank)
            files = measurement_files(name, NodeFile(nodes, rank, samples), module_list)
            if method.follows_from_measurements:
                scales = NodeFile(derive_scales(nodes, method, device), rank)
                files |= scale_files(replace(name, method=scale_method.upper()), scales)
            for file_name, content in files.items():
                (data_folder / file_name).write_bytes(content)

    common = {
        "observer": "maxabs",
        **module_filter.as_config(),
        "dump_stats_path": dump_stats_path(final_folder.resolve() if final_folder else Path(folder.name), device),
    }
    measure = {"method": "HOOKS", "mode": "MEASURE", "quantize_weight": False, "calibration_sample_interval": 1}
    quantize = {"mode": "QUANTIZE", "scale_method": scale_method, **(runtime_options or {})}
    if method.per_row or method.dynamic:
        quantize["scale_format"] = "CONST"  # vectors have no scalar form
    if method.dynamic:
        quantize["dynamic_quantization"] = True
    write_json(folder / f"maxabs_measure_{device.folder}.json", measure | common)
    write_json(quant_config_path(folder, device), quantize | common)
    facts = {"version": PROVENANCE_VERSION, "device": device.name, "world_sizes": world_sizes, "samples": samples}
    write_json(provenance_path(folder, device), facts | {"scale_method": scale_method, "source": provenance})


def stated_expert_layout(data_folder: Path, device: DeviceProfile, world_size: int) -> tuple[bool, str] | None:
    """Whether Kiln wrote this world for expert parallelism, and where that is said. None for files from elsewhere."""
    path = provenance_path(data_folder.resolve().parent, device)
    match read_json(path, "Restore or remove it.") if path.is_file() else None:
        case {"world_sizes": list(sizes), "source": {"expert_parallel": bool(parallel)}} if world_size in sizes:
            return parallel, f"so says {path} (remove it if they were measured again since)"
    return None


def dump_stats_path(folder: Path, device: DeviceProfile) -> str:
    return str(folder / device.folder / PREFIX)


def _loadable(module: str, node: Node) -> Node:
    if leaf_name(module) in BLOCK_MATMULS and not node.outputs:
        # Older recordings lack this output, which INC now requires. It then scaled by the second input.
        node = replace(node, outputs=node.inputs[1:])
    return _as_on_card(module, node)


def _as_on_card(module: str, node: Node) -> Node:
    """Round a node to BF16. A value that no scale could follow from is an error."""

    def held(value: float) -> float:
        rounded = round_to_bf16(value)
        if not 0 <= rounded <= BF16_MAX:
            raise KilnError(f"The largest magnitude at {module} is {value}. Check the model and data for overflow.")
        return rounded

    weight = None if node.weight is None else held(node.weight)
    return Node(tuple(map(held, node.inputs)), tuple(map(held, node.outputs)), weight)
