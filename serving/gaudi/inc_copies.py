"""Copy measurement and scale files for INC, written anew: it unpickles its files, and writes beside them."""

import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kiln.core.disk.files import atomic_file, fingerprint, write_json
from kiln.core.inc.file_names import PREFIX, FileName, data_files
from kiln.core.inc.nodes import Nodes
from kiln.core.inc.reading import read_measurements, read_module_list, read_scales
from kiln.core.inc.writing import measurement_files, scale_files


@dataclass(frozen=True)
class Copies:
    files: dict[str, bytes]
    ranks: list[Nodes]

    @property
    def digest(self) -> str:
        return fingerprint({name: hashlib.sha256(content).hexdigest() for name, content in self.files.items()})


def files_at(prefix: Path) -> list[FileName]:
    """The files that a `dump_stats_path` stands for."""
    return [name for name in data_files(prefix.parent) if name.prefix == prefix.name] if prefix.parent.is_dir() else []


def read_copies(folder: Path, names: list[FileName]) -> Copies:
    files: dict[str, bytes] = {}
    ranks = {}
    for name in names:
        if name.method:
            files |= scale_files(replace(name, prefix=PREFIX), read_scales(folder, name))
        else:
            data = read_measurements(folder, name)
            files |= measurement_files(replace(name, prefix=PREFIX), data, read_module_list(folder, name))
            ranks[name.rank] = data.nodes
    return Copies(files, list(ranks.values()))


def write_copies(copies: Copies, settings: dict[str, Any], cache: Path) -> Path:
    """Write them, and return their QUANT_CONFIG. Files are replaced one by one: another server may be reading."""
    settings = {key: value for key, value in settings.items() if key != "dump_stats_path"}
    folder = cache.resolve() / "inc" / fingerprint(settings, copies.digest)[:32]
    for name, content in copies.files.items():
        with atomic_file(folder / name) as scratch:
            scratch.write_bytes(content)
    write_json(config := folder / "quant_config.json", settings | {"dump_stats_path": str(folder / PREFIX)})
    os.utime(folder)  # pruning goes by the last use
    return config
