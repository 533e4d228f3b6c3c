"""Merge a LoRA adapter into its base, one tensor at a time."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.checkpoint.adapter_config import MERGE_IT, read_adapter_config
from kiln.core.checkpoint.derived import DerivedTensors
from kiln.core.checkpoint.files import ADAPTER_CONFIG, ADAPTER_FILES
from kiln.core.checkpoint.pickled import open_tensors
from kiln.core.checkpoint.tensors import TORCH_DTYPES, Tensors
from kiln.core.errors import InputError
from kiln.core.models.stored_names import WRAPPERS, StoredNames

FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<table>embedding_)?(?P<side>[AB])(\.default)?(\.weight)?")
WHOLE = re.compile(r"\.(base_layer|modules_to_save(\.default)?)(?=\.)")  # peft saves these in full
ROWS_AT_ONCE = 4096


def open_adapter(folder: Path) -> Tensors:
    if not (files := [name for name in ADAPTER_FILES if (folder / name).is_file()]):
        raise InputError(f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_FILES[0]}. Copy that file too.")
    return open_tensors(folder, files[:1])


def merge_lora(tensors: DerivedTensors, adapter: Tensors, names: StoredNames) -> None:
    """Saved modules replace the base's, and then the factors' products are added. A tied head becomes a copy."""
    config = read_adapter_config(adapter.folder / ADAPTER_CONFIG)
    stored = {WRAPPERS.sub("", name): name for name in adapter.info if ".original_module." not in name}
    if empty := next(
        (name for name, info in adapter.info.items() if not info.nbytes), None if stored else "every tensor"
    ):
        raise InputError(
            f"In the adapter {adapter.folder}, {empty} is empty. Gather its weights from the trainer's shards."
        )
    is_tied = names.ends[1] not in tensors.info
    if is_tied:
        tensors.copy(*names.ends)
    pairs: dict[tuple[str, bool], dict[str, str]] = {}
    for name, in_file in sorted(stored.items(), key=lambda pair: ".base_layer." not in pair[0]):  # saved modules last
        if factor := FACTOR.fullmatch(name):
            pairs.setdefault((factor["module"], bool(factor["table"])), {})[factor["side"]] = in_file
            continue
        target = _in_base(WHOLE.sub("", name), tensors, names, in_file)
        is_shared = is_tied and target in names.ends and ".base_layer." in name  # peft loads it into the tied tensor
        for one in names.ends if is_shared else (target,):
            old, new = tensors.describe(one), adapter.info[in_file]
            dtype = TORCH_DTYPES[old.dtype]
            nbytes = new.nbytes // TORCH_DTYPES[new.dtype].itemsize * dtype.itemsize
            tensors.put(one, replace(old, shape=new.shape, nbytes=nbytes), partial(_cast, adapter, in_file, dtype))
    for (module, is_table), sides in pairs.items():
        target = _in_base(f"{module}.weight", tensors, names, next(iter(sides.values())))
        info, read = tensors.get(target)
        a, b = (adapter.info[sides[side]].shape if side in sides else () for side in "AB")
        if not (
            len(a) == len(b) == 2 and a[0] == b[1] and (b[0], a[1]) == (info.shape[::-1] if is_table else info.shape)
        ):
            raise InputError(
                f"The adapter's factors for {module}, {list(b)} and {list(a)}, do not fit that weight of the base, "
                f"{list(info.shape)}. Name the model that it was trained on with --base."
            )
        factors = partial(_factors, adapter, sides, is_table)
        tensors.put(target, info, partial(_merged, read, factors, config.scaling(module, a[0])))


def _in_base(name: str, tensors: Tensors, names: StoredNames, in_file: str) -> str:
    for candidate in (name, f"model.{name}", name.removeprefix("model.")):
        saved = [candidate]
        if candidate not in tensors.info and candidate in names.in_modules:
            saved = list(names.as_saved({candidate: names.in_modules[candidate]}))
        if len(saved) == 1 and saved[0] in tensors.info:
            return saved[0]
    raise InputError(
        f"The adapter has {in_file}, which belongs to no tensor of its base. If that is the wrong model, name the "
        f"right one with --base. Otherwise: {MERGE_IT}"
    )


def _cast(adapter: Tensors, name: str, dtype: torch.dtype) -> Tensor:
    return adapter.read(name).to(dtype, copy=True)


def _factors(adapter: Tensors, sides: dict[str, str], is_table: bool) -> tuple[Tensor, Tensor]:
    """[rows, rank] and [rank, columns]."""
    a, b = (adapter.read(sides[side]).float() for side in "AB")
    return (a.T, b.T) if is_table else (b, a)


def _merged(read: Callable[[], Tensor], factors: Callable[[], tuple[Tensor, Tensor]], scaling: float) -> Tensor:
    """Summed in float32, and rounded once."""
    weight, (left, right) = read(), factors()
    blocks = zip(weight.split(ROWS_AT_ONCE), left.split(ROWS_AT_ONCE), strict=True)
    return torch.cat([(rows.float() + (part @ right) * scaling).to(weight.dtype) for rows, part in blocks])
