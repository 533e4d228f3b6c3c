"""Tuning's folder: a file of overriding tensors for each layer, and while it runs, the next layer's inputs."""

import json
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.checkpoint.source import read_json_object
from kiln.core.disk.files import atomic_file, write_json
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import KilnError
from kiln.core.quantization.tuning.report import FORMAT_VERSION, LayerReport, TuneReport

REPORT_FILE = "report.json"  # written last
_HIDDEN_FILE = "hidden.safetensors"


class Overrides(Mapping[str, Tensor]):
    """Tensors by their names in the bundle. Factors tie them to each other, so use all of them or none."""

    def __init__(self, folder: Path) -> None:
        if not (folder / REPORT_FILE).is_file():
            raise KilnError(f"Tuning in {folder} has not finished. Run it again; it resumes.")
        report = read_json_object(folder / REPORT_FILE)
        check_format_version(report.get("format_version"), FORMAT_VERSION, folder / REPORT_FILE)
        self._files: dict[str, Path] = {}
        for path in (_layer_file(folder, index) for index in range(len(report["layers"]))):
            try:
                with safe_open(path, framework="pt") as file:
                    self._files |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError):
                raise KilnError(f"{path} is missing or damaged. Run tuning again; it replaces the file.") from None

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class TuningFolder:
    """A file counts only if it is whole and has this `key`, which identifies the inputs. Any other is made again."""

    def __init__(self, folder: Path, key: str) -> None:
        self._folder, self._key = folder, key

    def finished_layers(self, depth: int) -> dict[int, LayerReport]:
        files = ((index, self._read(_layer_file(self._folder, index))) for index in range(depth))
        return {index: LayerReport.from_json(file[1]) for index, file in files if file}

    def begin(self) -> None:
        (self._folder / REPORT_FILE).unlink(missing_ok=True)
        for leftover in self._folder.glob(".*.safetensors.*.partial"):
            leftover.unlink()

    def write_layer(self, index: int, overrides: dict[str, Tensor], report: LayerReport) -> None:
        self._write(_layer_file(self._folder, index), overrides, report.as_json())

    def read_hidden(self) -> tuple[dict[str, Tensor], int] | None:
        """The inputs that were last written, and the layer that they are for."""
        return self._read(self._folder / _HIDDEN_FILE)

    def write_hidden(self, index: int, hidden: dict[str, Tensor]) -> None:
        self._write(
            self._folder / _HIDDEN_FILE, {name: part.cpu().contiguous() for name, part in hidden.items()}, index
        )

    def finish(self, report: TuneReport) -> None:
        write_json(self._folder / REPORT_FILE, report.as_json())
        (self._folder / _HIDDEN_FILE).unlink(missing_ok=True)

    def _write(self, path: Path, tensors: dict[str, Tensor], note: Any) -> None:
        header = {"format_version": FORMAT_VERSION, "key": self._key, "checksum": _checksum(tensors), "note": note}
        with atomic_file(path) as scratch:
            save_tensors(tensors, scratch, {"kiln": json.dumps(header)})

    def _read(self, path: Path) -> tuple[dict[str, Tensor], Any] | None:
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads(file.metadata()["kiln"])
                if (header["format_version"], header["key"]) != (FORMAT_VERSION, self._key):
                    return None
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
            return (tensors, header["note"]) if header["checksum"] == _checksum(tensors) else None
        except (OSError, SafetensorError, KeyError, TypeError, ValueError):
            return None


def _layer_file(folder: Path, index: int) -> Path:
    return folder / f"layer-{index:04d}.safetensors"


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].view(torch.uint8).numpy().data, zlib.crc32(name.encode(), checksum))
    return checksum
