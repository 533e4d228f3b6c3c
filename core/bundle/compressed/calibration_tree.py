"""Put a calibration into `<out>/<model>/`, which may already hold others."""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.core.bundle.compressed.inc_files import write_inc_files
from kiln.core.disk.files import atomic_file, atomic_folder
from kiln.core.inc.file_names import PREFIX
from kiln.core.inc.nodes import Nodes
from kiln.core.inc.tree import provenance_path
from kiln.core.models.architecture import Architecture
from kiln.core.quantization.scheme import Scheme


@dataclass(frozen=True)
class Tree:
    sizes: list[int]  # card counts
    files: list[Path]


def update_tree(
    folder: Path,
    architecture: Architecture,
    scheme: Scheme,
    ranks: Callable[[int], list[Nodes]],
    sizes: list[int],
    expert_parallel: bool,
    samples: int | None,
    provenance: dict[str, Any],
) -> Tree:
    """Write a calibration. Card counts add up over runs of one measurement; other files go to a backup, as with INC."""
    data_folder = folder / scheme.device.folder
    with tempfile.TemporaryDirectory() as temporary, atomic_folder(data_folder) as scratch:
        sizes = sorted({*sizes, *_earlier_sizes(provenance_path(folder, scheme.device), provenance)})
        new = Path(temporary)
        worlds = [ranks(size) for size in sizes]
        write_inc_files(new, folder, architecture, scheme, worlds, expert_parallel, samples, provenance)
        files = sorted(path.relative_to(new) for path in new.rglob("*") if path.is_file())
        configs = [path for path in files if not path.parent.name]

        if data_folder.is_dir():
            shutil.copytree(data_folder, scratch, symlinks=True, dirs_exist_ok=True)
        earlier = {path: new / data_folder.name / path.name for path in scratch.glob(f"{PREFIX}_*") if path.is_file()}
        outdated = [old for old, fresh in earlier.items() if not _same_bytes(old, fresh)]
        # Users edit the two configs.
        edited = [folder / path for path in configs if path.name.startswith("maxabs_") and (folder / path).is_file()]
        edited = [old for old in edited if not _same_bytes(old, new / old.name)]
        if outdated or edited:
            backup = scratch / f"backup_{PREFIX}_{_next_backup_number(scratch)}"
            backup.mkdir()
            for path in edited:
                shutil.copyfile(path, backup / path.name)
            for path in earlier if outdated else ():
                path.rename(backup / path.name)
        shutil.copytree(new / data_folder.name, scratch, dirs_exist_ok=True)
        contents = {path: (new / path).read_bytes() for path in configs}
    for path, content in contents.items():
        with atomic_file(folder / path) as config:
            config.write_bytes(content)
    return Tree(sizes, [folder / path for path in files])


def _earlier_sizes(path: Path, provenance: dict[str, Any]) -> list[int]:
    try:
        earlier = json.loads(path.read_bytes())
        return list(earlier["world_sizes"]) if earlier["source"] == provenance else []
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _same_bytes(old: Path, new: Path) -> bool:
    return new.is_file() and old.read_bytes() == new.read_bytes()


def _next_backup_number(folder: Path) -> int:
    numbers = (path.name.rpartition("_")[2] for path in folder.glob(f"backup_{PREFIX}_*"))
    return 1 + max((int(number) for number in numbers if number.isdecimal()), default=0)
