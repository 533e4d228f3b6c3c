"""Measurements that INC recorded on cards, or that Kiln wrote earlier."""

from dataclasses import dataclass, field
from pathlib import Path

from kiln.core.choices import Target
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.core.inc.file_names import FileName, data_files, describe_ranks
from kiln.core.inc.nodes import BLOCK_MATMULS, Nodes, idle_experts, leaf_name
from kiln.core.inc.reading import read_measurements, read_module_list
from kiln.core.numerics.devices import DEVICES


@dataclass(frozen=True)
class Recording:
    """The measurements of every rank of one server."""

    ranks: list[Nodes]
    device: Target | None = None
    modules: list[str] = field(default_factory=list)  # selected, whether called or not
    samples: int | None = None  # forward passes

    def fingerprint(self) -> str:
        """A hash of the numbers and the device, so that neither the folder's place nor the file format matters."""
        ranks = [
            {name: (node.inputs, node.outputs, node.weight) for name, node in nodes.items()} for nodes in self.ranks
        ]
        return fingerprint(self.device, ranks)


def read_recording(folder: Path) -> Recording:
    """Read the largest world size that has all its ranks: the smaller ones were merged from it."""
    folder = find_data_folder(folder)
    worlds = measured_worlds(folder)
    complete = [size for size, names in worlds.items() if len(names) == size]
    if not complete:
        size = max(worlds)
        raise InputError(
            f"{folder} lacks the measurements of {describe_ranks(missing_ranks(worlds[size], size))} of {size}. "
            "Each rank saw only its share of the model. Copy the files of every rank into this folder."
        )
    names = worlds[max(complete)].values()
    files = [read_measurements(folder, name) for name in names]
    listed = [module for name in names for module in read_module_list(folder, name)]
    modules = list(dict.fromkeys([*listed, *(module for file in files for module in file.nodes)]))
    return Recording([file.nodes for file in files], recorded_device(folder), modules, files[0].samples)


def find_data_folder(folder: Path) -> Path:
    """`folder` itself, or the `g2` or `g3` under a calibration tree or under a bundle's `inc`."""
    if data_files(folder):
        return folder
    below = [parent / device.folder for parent in (folder, folder / "inc") for device in DEVICES.values()]
    found = [path for path in below if path.is_dir() and data_files(path)]
    if len(found) > 1:
        raise InputError(f"{folder} holds several recordings. Give one of: {', '.join(map(str, found))}.")
    if not found:
        raise InputError(
            f"{folder} holds no measurement files, which have names like inc_output_hooks_maxabs_0_1.json. "
            "Give the folder that dump_stats_path points into."
        )
    return found[0]


def measured_worlds(folder: Path) -> dict[int, dict[int, FileName]]:
    """World size -> rank -> measurement file, both ascending."""
    names = [name for name in data_files(folder) if not name.method]
    if not names:
        raise InputError(f"{folder} holds scale files but no measurements, and INC needs those. Copy them here too.")
    if len(prefixes := sorted({name.prefix for name in names})) > 1:
        raise InputError(f"{folder} mixes the recordings {' and '.join(prefixes)}. Give each a folder of its own.")
    worlds: dict[int, dict[int, FileName]] = {}
    for name in names:
        worlds.setdefault(name.world_size, {})[name.rank] = name
    return worlds


def missing_ranks(names: dict[int, FileName], world_size: int) -> list[int]:
    return [rank for rank in range(world_size) if rank not in names]


def recorded_device(data_folder: Path) -> Target | None:
    """The device that a folder is named after, as by Intel's driver. The files do not say."""
    name = data_folder.resolve().name
    return next((device.name for device in DEVICES.values() if device.folder == name), None)


def recording_warnings(ranks: list[Nodes], device: Target | None) -> list[str]:
    """Flaws in measurements that INC would pass in silence, or meet only on the card."""
    warnings = []
    if idle := sum(len(idle_experts(nodes)) for nodes in ranks):
        warnings.append(
            f"{idle} expert entries saw no token, nor did any other of their layer in these files. INC gives them "
            "the smallest scale, which clips. Copy the files of every rank into the folder, and run this again."
        )
    needs_outputs = (*BLOCK_MATMULS, "o_proj", "down_proj")
    named = [(name, node) for nodes in ranks for name, node in nodes.items()]
    if outdated := sorted({name for name, node in named if leaf_name(name) in needs_outputs and not node.outputs}):
        warnings.append(
            f"{len(outdated)} nodes, such as {outdated[0]}, lack outputs that current versions of INC require. "
            "Measure again to serve with those."
        )
    if device:
        limit = DEVICES[device].aligned_limit
        if clipped := sorted({name for name, node in named if max(node.inputs, default=0) > limit}):
            warnings.append(
                f"{len(clipped)} nodes, such as {clipped[0]}, saw inputs above {limit:g}, where aligned scales "
                f"clip on {DEVICES[device].label}. Block them, or use maxabs_pow2."
            )
    return warnings
