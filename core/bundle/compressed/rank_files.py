"""A bundle's `ranks/`: for each vLLM worker, a small checkpoint that holds only its share."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.shard_writer import LazyTensors, write_shards
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.disk.files import write_json
from kiln.core.disk.formats import check_format_version
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.rank_shares import Layout, Share, rank_shares
from kiln.core.progress import Progress, no_progress

FORMAT_VERSION = 1
RANKS = "ranks"
SHARES_FILE = "shares.json"
NAN_BYTE = 0xFF  # repeated, it is NaN in FP8, BF16, FP16 and FP32


def rank_folder(bundle: Path, stage: int, rank: int) -> Path:
    return bundle / RANKS / f"pp{stage}-tp{rank}"


def write_rank_files(
    architecture: Architecture, layout: Layout, ledger: Ledger, progress: Progress = no_progress
) -> None:
    """Cut each worker's files from the checkpoint that already stands in the ledger's folder."""
    whole = TensorFiles(ledger.folder)
    for done, (stage, rank) in enumerate(product(range(layout.pp), range(layout.tp))):
        progress(done, layout.pp * layout.tp, "ranks")
        shares = rank_shares(architecture, whole.info, layout, stage, rank)
        entries, described = [], {}
        for name, share in shares.items():
            info = whole.info[name]
            size = info.nbytes // info.shape[share.axis] * share.length if share else info.nbytes
            entries.append(LazyTensors({name: size}, partial(_cut, whole, name, share)))
            if share:
                described[name] = {"size": info.shape[share.axis], **asdict(share)}
        folder = rank_folder(ledger.folder, stage, rank)
        write_shards(entries, folder, ledger)
        write_json(folder / SHARES_FILE, {"format_version": FORMAT_VERSION, **asdict(layout), "shares": described})


def read_rank_files(bundle: Path, layout: Layout, stage: int, rank: int) -> Iterator[tuple[str, Tensor]]:
    """Tensors in their full shape, which is what vLLM's models take. Other workers' parts are NaN."""
    path = rank_folder(bundle, stage, rank) / SHARES_FILE
    document = read_json_object(path) if path.is_file() else {}
    if document:
        check_format_version(document["format_version"], FORMAT_VERSION, path)
    if not asdict(layout).items() <= document.items():
        raise InputError(f"{bundle} has no per-rank files for {layout}. Serve it with vLLM's default load format.")
    files = TensorFiles(path.parent)
    for name in files.info:
        stored, share = files.read(name), document["shares"].get(name)
        yield name, _spread(stored, **share) if share else stored


def _cut(whole: TensorFiles, name: str, share: Share | None) -> dict[str, Tensor]:
    tensor = whole.read(name)
    if share:
        tensor = torch.cat([tensor.narrow(share.axis, start, stop - start) for start, stop in share.runs], share.axis)
    return {name: tensor}


def _spread(stored: Tensor, size: int, axis: int, runs: list[list[int]]) -> Tensor:
    shape = (*stored.shape[:axis], size, *stored.shape[axis + 1 :])
    filling = torch.full((math.prod(shape) * stored.itemsize,), NAN_BYTE, dtype=torch.uint8, device="cpu")
    full = filling.view(stored.dtype).view(shape)
    for (start, stop), part in zip(runs, stored.split([stop - start for start, stop in runs], axis), strict=True):
        full.narrow(axis, start, stop - start).copy_(part)
    return full
