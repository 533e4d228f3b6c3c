"""Check a V4 or V4.1 bundle whose hashes hold: its ranks fit their plan, are whole, and in the target's range."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.bundle.deepseek_v4.gaudi_range import LARGEST_CODE
from kiln.core.bundle.deepseek_v4.sidecars import sidecar_matrices
from kiln.core.bundle.manifest import Manifest
from kiln.core.checkpoint.deepseek.names import model_shapes
from kiln.core.checkpoint.deepseek.prepared import PREPARED, Prepared, RankFile, StoredTensors
from kiln.core.checkpoint.deepseek.shares import NAN_CODE, decode_scales, row_pieces
from kiln.core.errors import KilnError
from kiln.core.progress import Progress


def find_rank_problems(bundle: Path, manifest: Manifest, progress: Progress) -> list[str]:
    try:
        return list(dict.fromkeys(_problems(Prepared(bundle / PREPARED, hash_files=False), manifest, progress)))
    except KilnError as error:
        return [str(error).removesuffix(". Prepare the bundle again.")]


def _problems(prepared: Prepared, manifest: Manifest, progress: Progress) -> Iterator[str]:
    if (prepared.tp, prepared.pp) != (manifest.launch.tp, manifest.launch.pp):
        yield f"{PREPARED}/ is cut for other parallel sizes than the manifest names"
    for record in filter(None, (*prepared.manifest["rank_files"].values(), prepared.manifest["engram_file"])):
        if manifest.files.get(f"{PREPARED}/{record['file']}") != record["sha256"]:
            yield f"the two manifests disagree on {record['file']}"
    tables = prepared.engram_tables()
    held = {name: info.shape for name, info in tables.info.items()} if tables else {}
    in_range = manifest.target == "gaudi2" and not prepared.config.is_v41

    for done, place in enumerate(product(range(prepared.pp), range(prepared.tp))):
        progress(done, prepared.pp * prepared.tp, "ranks")
        rank, sidecars = prepared.rank(*place), list(prepared.sidecars(*place))
        held |= _whole_shapes(rank, prepared.tp)
        for name, spec in rank.specs.items():
            if spec.dtype == "F8_E4M3":
                yield from _check_codes(rank, name, LARGEST_CODE if in_range else NAN_CODE - 1)
            elif spec.block or name.endswith("_s16"):
                yield from _check_scales(rank, name)
            elif name.endswith(".tid2eid") and not _names_experts(rank.tensor(name), prepared.config.n_routed_experts):
                yield f"{name} names an expert that does not exist"
        copies = {name: file for file in sidecars for name in file.info}
        for sidecar in prepared.manifest["kiln"]["sidecars"]:
            yield from (
                f"{sidecar} lacks {name}" for name in sidecar_matrices(sidecar, rank.specs) if name not in copies
            )
        for name, file in copies.items():
            yield from _check_codes(file, name, LARGEST_CODE) if name.endswith(".weight") else _check_scales(file, name)

    for name, shape in model_shapes(prepared.config).items():
        if held.get(name) != shape:
            yield (
                f"{name} is missing" if name not in held else f"{name} has shape {list(held[name])}, not {list(shape)}"
            )


def _whole_shapes(rank: RankFile, tp: int) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, spec in rank.specs.items():
        prefix, _, leaf = name.rpartition(".")
        if spec.original_shape is None:
            shapes[name] = tuple(size * tp if axis == spec.tp_axis else size for axis, size in enumerate(spec.shape))
        elif leaf.endswith("q16") and name.replace("_q16", "_s16") in rank.specs:
            count, rows, columns = spec.original_shape
            parts, shape = (
                (("w2",), (rows, columns * tp)) if leaf == "w2_q16" else (("w1", "w3"), (rows // 2 * tp, columns))
            )
            shapes |= {f"{prefix}.{expert}.{part}.weight": shape for expert in range(count) for part in parts}
    return shapes


def _names_experts(table: Tensor, count: int) -> bool:
    return bool(((table >= 0) & (table < count)).all())


def _pieces(file: StoredTensors, name: str) -> Iterator[Tensor]:
    info = file.info[name]
    return row_pieces(file, name, 0, info.shape[0] if info.shape else 1)


def _check_codes(file: StoredTensors, name: str, largest: int) -> Iterator[str]:
    if any((rows.reshape(-1).view(torch.uint8) & 0x7F).max() > largest for rows in _pieces(file, name)):
        yield f"{name} holds NaN, or a value above {240 if largest == LARGEST_CODE else 448}"


def _check_scales(file: StoredTensors, name: str) -> Iterator[str]:
    for rows in _pieces(file, name):
        least, most = decode_scales(torch.stack(rows.aminmax())).tolist()
        if not 0 <= least <= most < torch.inf:
            yield f"{name} is not a finite scale"
