"""Write a checkpoint's quantized weights, one matrix at a time."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kiln.core.bundle.companions import copy_companions, without_paths
from kiln.core.bundle.compressed.checkpoint_config import rounded_config
from kiln.core.bundle.compressed.loader_guards import EXPERTS_GUARD
from kiln.core.checkpoint.finite import finite
from kiln.core.checkpoint.shard_writer import LazyTensors, write_shards
from kiln.core.disk.files import write_json
from kiln.core.disk.ledger import Ledger
from kiln.core.models.checkpoint import Checkpoint, expert_tensors
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.groups import Group, fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme

Overrides = Mapping[str, Tensor]  # tensors by their names in the bundle, to be stored in place of the usual ones


def write_checkpoint(
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    overrides: Overrides,
    ledger: Ledger,
    progress: Progress = no_progress,
    ready_files: Sequence[Path] = (),
) -> None:
    """Write everything that vLLM loads, with the scheme's weights rounded."""
    # Scales go beside their weight, for loaders that take one shard at a time.
    groups = fused_groups(checkpoint, scheme)
    entries = [LazyTensors(group.sizes, partial(_convert, group, scales, overrides)) for group in groups]
    config = rounded_config(checkpoint.architecture, scheme)
    write_weights(checkpoint, scheme, entries, scales, overrides, config, ledger, progress, ready_files)


def write_weights(
    checkpoint: Checkpoint,
    scheme: Scheme,
    rounded: list[LazyTensors],
    scales: Scales,
    overrides: Overrides,
    config: dict[str, Any],
    ledger: Ledger,
    progress: Progress,
    ready_files: Sequence[Path] = (),
) -> None:
    """Write the quantized tensors, the cache's scales, and a copy of every other tensor, known to the model or not."""
    architecture, entries = checkpoint.architecture, list(rounded)
    stored = ChainMap(overrides, scales.tensors)  # type: ignore[arg-type]  # it is only read
    placed = {name for entry in entries for name in entry.sizes}
    cache_scales = {name: scale.nbytes for name, scale in scales.tensors.items() if name not in placed}
    entries.append(LazyTensors(cache_scales, lambda: {name: stored[name] for name in cache_scales}))
    placed |= set(cache_scales)
    placed |= {f"{member}.weight" for linear in scheme.linears(architecture) for member in linear.members}
    placed |= {name for experts in scheme.experts(architecture) for name in expert_tensors(experts)}
    if _head_is_duplicate(checkpoint):
        placed.add(f"{architecture.head}.weight")
    entries += _copies(checkpoint, checkpoint.tensors.info.keys() - placed, overrides)
    if scheme.unstacks_experts(architecture):
        entries.append(LazyTensors({EXPERTS_GUARD: 4}, lambda: {EXPERTS_GUARD: torch.zeros(1, dtype=torch.float32)}))
    _write_files(checkpoint, entries, config, ledger, progress, ready_files)


def write_dequantized(checkpoint: Checkpoint, ledger: Ledger, progress: Progress = no_progress) -> None:
    """Write an FP8 source as a plain BF16 checkpoint."""
    entries = _copies(checkpoint, checkpoint.tensors.info, {})
    _write_files(checkpoint, entries, checkpoint.architecture.raw_config, ledger, progress)


def _write_files(
    checkpoint: Checkpoint,
    entries: list[LazyTensors],
    config: dict[str, Any],
    ledger: Ledger,
    progress: Progress,
    ready_files: Sequence[Path] = (),
) -> None:
    write_shards(entries, ledger.folder, ledger, progress, ready_files)
    write_json(ledger.folder / "config.json", without_paths(config))
    copy_companions(checkpoint.folder, checkpoint.companions, ledger.folder)


def _convert(group: Group, scales: Scales, overrides: Overrides) -> dict[str, Tensor]:
    given = {name: overrides[name] for name in group.sizes if name in overrides}
    return (
        given if len(given) == len(group.sizes) else group.rounded_to_nearest(ChainMap(given, scales.tensors)) | given
    )


def _copies(checkpoint: Checkpoint, names: Iterable[str], overrides: Overrides) -> list[LazyTensors]:
    def read(name: str) -> dict[str, Tensor]:
        return {name: finite(overrides[name] if name in overrides else checkpoint.tensors.read(name), name)}

    return [LazyTensors({name: checkpoint.tensors.info[name].nbytes}, partial(read, name)) for name in sorted(names)]


def _head_is_duplicate(checkpoint: Checkpoint) -> bool:
    head, tensors = f"{checkpoint.architecture.head}.weight", checkpoint.tensors
    if not checkpoint.architecture.tied or head not in tensors.info:
        return False
    return torch.equal(tensors.read(head), tensors.read(f"{checkpoint.architecture.embedding}.weight"))
