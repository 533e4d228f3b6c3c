"""A bundle's `prepared/`, the folder that the 1Cat fork loads: rank files, their plan, and its own manifest."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kiln.core.checkpoint.deepseek.config import parse_v4_config
from kiln.core.checkpoint.deepseek.plan import LAYOUT_VERSION, Spec, rank_name
from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.tensors import TensorInfo, map_rows, read_header
from kiln.core.disk.files import file_sha256
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import KilnError
from kiln.kernels.mxfp4 import BLOCK, GROUP, deinterleave, scale_bytes

MANIFEST = "manifest.json"  # the fork's, which is not the bundle's
FORMAT_VERSION = 1
PREPARED = "prepared"
PLAN_FILE = "preparation-plan.json"
ENGRAM_FILE = "engram.safetensors"
SIDECARS = "sidecars"


def fork_fingerprint(value: Any) -> str:
    """The fork's fingerprint of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def rank_metadata(manifest: dict[str, Any], stage: int, rank: int) -> dict[str, str]:
    """What binds a rank file's header to its plan and its place."""
    bound = {key: str(manifest[key]) for key in ("plan_fingerprint", "model_revision", "prepared_layout_version")}
    return {"format": "pt", **bound, "pp_rank": str(stage), "tp_rank": str(rank)}


class StoredTensors:
    """One safetensors file, mapped."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.info: dict[str, TensorInfo] = read_header(path)

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        return map_rows(self.path.parent, self.info[name], start, stop)

    def tensor(self, name: str) -> Tensor:
        return self.rows(name)


class RankFile(StoredTensors):
    def __init__(self, path: Path, specs: dict[str, Spec]) -> None:
        super().__init__(path)
        self.specs = specs


class Prepared:
    """A `prepared/` folder.

    Opening it checks the manifest against the plan and the config. Opening a file checks that file.
    """

    def __init__(self, folder: Path, *, hash_files: bool = True) -> None:
        self.folder, self._hash_files = folder, hash_files
        self.manifest, self._plan = read_json_object(folder / MANIFEST), read_json_object(folder / PLAN_FILE)
        check_format_version(self.manifest.get("format_version"), FORMAT_VERSION, folder / MANIFEST)
        check_format_version(self.manifest.get("prepared_layout_version"), LAYOUT_VERSION, folder / MANIFEST)
        agrees = all(self.manifest.get(key) == value for key, value in self._plan.items() if key != "ranks")
        self._require(
            agrees and fork_fingerprint(self._plan) == self.manifest.get("plan_fingerprint"),
            PLAN_FILE,
            "is not the plan of its manifest",
        )
        for name, digest in self.manifest["metadata_sha256"].items():
            self._require(
                (folder / name).is_file() and file_sha256(folder / name) == digest, name, "does not match its hash"
            )
        self.config = parse_v4_config(read_json_object(folder / "config.json"))
        self.tp: int = self.manifest["tensor_parallel_size"]
        self.pp: int = self.manifest["pipeline_parallel_size"]

    def rank(self, stage: int, rank: int) -> RankFile:
        name = rank_name(stage, rank)
        specs = {tensor: Spec.from_json(fields) for tensor, fields in self._plan["ranks"][name].items()}
        file = RankFile(self._checked(self.folder, self.manifest["rank_files"][name]), specs)
        with safe_open(file.path, framework="numpy") as opened:
            self._require(
                opened.metadata() == rank_metadata(self.manifest, stage, rank),
                file.path.name,
                "belongs to another plan or rank",
            )
        stored = {tensor: (info.dtype, info.shape) for tensor, info in file.info.items()}
        planned = {tensor: (spec.dtype, spec.shape) for tensor, spec in specs.items()}
        self._require(stored == planned, file.path.name, "does not hold the tensors of its plan")
        return file

    def sidecars(self, stage: int, rank: int) -> Iterator[StoredTensors]:
        name = rank_name(stage, rank)
        for folder in (self.folder / SIDECARS / sidecar for sidecar in self.manifest["kiln"]["sidecars"]):
            manifest = read_json_object(folder / MANIFEST)
            is_bound = manifest.get("source_manifest_sha256") == file_sha256(self.folder / MANIFEST)
            self._require(is_bound, f"{SIDECARS}/{folder.name}", "was made from other rank files")
            if record := manifest["rank_files"].get(name):
                yield StoredTensors(self._checked(folder, record))

    def engram_tables(self) -> StoredTensors | None:
        """The Engram tables, checked by size alone: they have hundreds of gigabytes, which `kiln serve` hashes once."""
        if not (record := self.manifest["engram_file"]):
            return None
        return StoredTensors(self._checked(self.folder, record | {"sha256": None}))

    def joined(self) -> Iterator[tuple[str, Tensor]]:
        """The unsharded tensors under their published names, one at a time. Bytes come as uint8."""
        for stage in range(self.pp):
            ranks = [self.rank(stage, rank) for rank in range(self.tp)]
            for name, spec in ranks[0].specs.items():
                parts = [rank.tensor(name) for rank in ranks]
                if spec.original_shape:
                    yield from _joined_experts(name, spec.original_shape, parts)
                elif spec.source == name:
                    yield name, self._joined_slices(spec, parts)
        if tables := self.engram_tables():
            yield from ((name, tables.tensor(name)) for name in tables.info)

    def _joined_slices(self, spec: Spec, parts: list[Tensor]) -> Tensor:
        if (axis := spec.tp_axis) is None:
            return parts[0]
        whole = torch.cat(parts, axis)
        step = self.config.weight_block_size[axis] // spec.block[axis] if spec.block else 1
        return whole[::step] if axis == 0 else whole[:, ::step]

    def _checked(self, folder: Path, record: dict[str, Any]) -> Path:
        path = folder / Path(record["file"]).name
        self._require(path.is_file() and path.stat().st_size == record["bytes"], path.name, "is missing or cut short")
        if self._hash_files and record["sha256"]:
            self._require(file_sha256(path) == record["sha256"], path.name, "does not match its hash")
        return path

    def _require(self, holds: bool, name: str, complaint: str) -> None:
        if not holds:
            raise KilnError(f"In {self.folder}, {name} {complaint}. Prepare the bundle again.")


def _joined_experts(name: str, shape: tuple[int, ...], parts: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
    prefix, _, leaf = name.rpartition(".")
    projections, axis = (("w1", "w3"), 0) if leaf.startswith("w13") else (("w2",), 1)
    rows, is_codes = shape[1] // len(projections), leaf.endswith("q16")

    def restored(interleaved: Tensor) -> Tensor:
        if is_codes:
            return deinterleave(interleaved.view(torch.uint8).unflatten(1, (-1, BLOCK)))[:rows, : shape[2] // 2]
        return scale_bytes(interleaved.unflatten(1, (-1, BLOCK)))[:rows, : shape[2] // GROUP]

    for expert in range(shape[0]):
        for place, projection in enumerate(projections):
            slices = [restored(part[expert].chunk(len(projections))[place]) for part in parts]
            yield f"{prefix}.{expert}.{projection}.{'weight' if is_codes else 'scale'}", torch.cat(slices, axis)
