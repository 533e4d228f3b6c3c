"""Read a folder, or an adapter with its base, as the model that vLLM would serve. Only headers are read here."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from kiln.core.checkpoint.deepseek.config import is_v4_config
from kiln.core.checkpoint.derived import DerivedTensors
from kiln.core.checkpoint.files import (
    ADAPTER_CONFIG,
    MISTRALS_OWN,
    TOKENIZER_FILES,
    companions_in,
    read_json_object,
    weight_files,
)
from kiln.core.checkpoint.fp8_source import dequantized
from kiln.core.checkpoint.pickled import open_tensors
from kiln.core.checkpoint.source import EMBEDDING_MODULES
from kiln.core.checkpoint.tensors import TORCH_DTYPES, TensorFiles, Tensors
from kiln.core.checkpoint.tokenizer import has_tokenizer, read_tokenizer
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.models.checkpoint import QUANTIZATION, SOURCE_DTYPES, is_stacked, is_transposed, source_architecture
from kiln.core.models.layers import Experts
from kiln.core.models.lora import merge_lora, open_adapter
from kiln.core.models.opening import open_checkpoint
from kiln.core.models.served_config import as_served, check_generates, lacks_some_biases, with_text_key
from kiln.core.models.stored_names import StoredNames

# Mistral's name -> transformers', for tensors that the two formats store alike.
MISTRAL_TWINS = {
    "norm.weight": "model.norm.weight",
    "layers.0.attention.wv.weight": "model.layers.0.self_attn.v_proj.weight",
}
TEMPLATE_FILE = "chat_template.jinja"
POSITION_KEYS = ("rope_parameters", "max_position_embeddings", "sliding_window")  # a trainer may have changed them


@dataclass(frozen=True)
class GivenModel:
    config: dict[str, Any]
    tensors: Tensors
    files: dict[str, Path]  # all that are read, which identify it
    tokenizer_folder: Path
    # What it takes before vLLM can load it: nothing, a folder with this config and links, or new files of weights.
    needs: Literal["nothing", "config", "weights"]


def served_config(raw_config: dict[str, Any], *, has_adapter: bool) -> dict[str, Any]:
    if has_adapter and (raw_config.get(QUANTIZATION) or is_v4_config(raw_config)):
        raise InputError("The adapter's base is quantized. Name the BF16 form of that model with --base.")
    return raw_config if is_v4_config(raw_config) else as_served(raw_config)


def check_is_quantized(folder: Path, raw_config: dict[str, Any]) -> None:
    """Refuse a `quantization_config` that was left behind, as by merging a QLoRA adapter."""
    key = next((key for key in (QUANTIZATION, "compression_config") if raw_config.get(key)), None)  # vLLM reads both
    infos = open_tensors(folder).info.values() if key and weight_files(folder) else ()
    if infos and all(info.dtype in SOURCE_DTYPES for info in infos):
        raise InputError(
            f"config.json in {folder} has a {key}, but no weight is quantized, and vLLM would load them "
            "wrongly. Remove that key."
        )


def read_given(folder: Path, adapter_folder: Path | None = None) -> GivenModel:
    raw = read_json_object(folder / "config.json")
    files = {name: folder / name for name in ("config.json", *weight_files(folder), *companions_in(folder))}
    if is_v4_config(raw) and not adapter_folder:
        return GivenModel(raw, open_checkpoint(folder).tensors, files, folder, "nothing")
    check_is_quantized(folder, raw)
    config = served_config(raw, has_adapter=bool(adapter_folder))
    architecture = source_architecture(config)
    check_generates(config)
    _check_is_one_model(folder, has_adapter=bool(adapter_folder))
    stored = dequantized(folder, config[QUANTIZATION]) if config.get(QUANTIZATION) else open_tensors(folder)
    tensors, names, tokenizer_folder = DerivedTensors(stored), StoredNames(architecture), folder
    names.rename(tensors)
    if (
        architecture.tied and names.ends[1] in tensors.info and names.ends[0] not in tensors.info
    ):  # safetensors keeps either one
        tensors.put(names.ends[0], *tensors.pop(names.ends[1]))
    for experts in architecture.experts if architecture.family.transposes else ():
        _transpose_stacks(tensors, experts)
    if lacks_some_biases(raw):
        _add_zero_biases(tensors, names)
    if adapter_folder:
        names.check(tensors)
        _check_same_positions(adapter_folder, architecture)
        if architecture.tied and names.ends[1] in tensors.info and _ends_are_equal(tensors, names):
            tensors.pop(names.ends[1])
        merge_lora(tensors, adapter := open_adapter(adapter_folder), names)
        config = with_text_key(config, "vocab_size", tensors.info[names.ends[0]].shape[0])
        if has_tokenizer(adapter_folder):
            tokenizer_folder = adapter_folder
            has_template = read_tokenizer(adapter_folder, str(adapter_folder)).chat_template
            if not has_template and read_tokenizer(folder, str(folder)).chat_template and TEMPLATE_FILE not in files:
                raise InputError(
                    f"The tokenizer in {adapter_folder} has no chat template, and its base's has one. Save that as "
                    f"{TEMPLATE_FILE} in the adapter's folder, or remove the tokenizer's files from there."
                )
            replaced = set(TOKENIZER_FILES) - (set() if has_template else {TEMPLATE_FILE})
            files = {name: path for name, path in files.items() if name not in replaced and "/" not in name}
        files |= {
            name: adapter_folder / name for name in (ADAPTER_CONFIG, *adapter.files, *companions_in(adapter_folder))
        }
    if architecture.tied and names.ends[1] in tensors.info:
        if not _ends_are_equal(tensors, names):  # as vLLM does
            config = with_text_key(config, "tie_word_embeddings", False) | {"tie_word_embeddings": False}
        elif tensors.is_changed:
            tensors.pop(names.ends[1])
    if config != raw:
        names = StoredNames(source_architecture(config))
    _check_dtypes(tensors, names)
    names.check(tensors)
    _check_mistrals_own(folder, tensors)

    if tensors.is_changed or not isinstance(stored, TensorFiles):
        if config.get(QUANTIZATION):
            raise InputError(f"The FP8 weights in {folder} are not named as vLLM expects. Give the BF16 model.")
        return GivenModel(config, tensors, files, tokenizer_folder, "weights")
    # vLLM would prefer Mistral's own files, and cannot read a config with a byte-order mark.
    is_plain = config == raw and not any(folder.glob(MISTRALS_OWN)) and files["config.json"].read_bytes()[:2].isascii()
    return GivenModel(config, tensors, files, folder, "nothing" if is_plain else "config")


def _check_is_one_model(folder: Path, *, has_adapter: bool) -> None:
    if (folder / ADAPTER_CONFIG).exists() and not has_adapter:
        raise InputError(f"{folder} holds a LoRA adapter too. Name the model that it belongs on with --base.")
    if (folder / EMBEDDING_MODULES).is_file() and b"Pooling" in (folder / EMBEDDING_MODULES).read_bytes():
        raise InputError(
            f"{folder} is an embedding model by its {EMBEDDING_MODULES}, so vLLM would not let it write text, and Kiln "
            "cannot judge it. If it is meant to write text, remove that file."
        )


def _check_same_positions(adapter_folder: Path, base: Architecture) -> None:
    if not (path := adapter_folder / "config.json").is_file():
        return
    own = source_architecture({key: value for key, value in read_json_object(path).items() if key != QUANTIZATION})
    for key in POSITION_KEYS:
        if getattr(own.config, key, None) != getattr(base.config, key, None):
            raise InputError(
                f"{path} has other {key} than the adapter's base. If the adapter was trained with them, put them "
                "into a copy of the base, and name that with --base. Otherwise remove the file."
            )


def _ends_are_equal(tensors: Tensors, names: StoredNames) -> bool:
    embedding, head = map(tensors.read, names.ends)
    return torch.equal(embedding, head.to(embedding.dtype))


def _transpose_stacks(tensors: DerivedTensors, experts: Experts) -> None:
    for name in experts.stacked if is_stacked(tensors, experts) and not is_transposed(tensors, experts) else ():
        info, read = tensors.get(name)
        shape = (*info.shape[:-2], *info.shape[:-3:-1])
        tensors.put(name, replace(info, shape=shape), partial(lambda read: read().mT.contiguous(), read))


def _add_zero_biases(tensors: DerivedTensors, names: StoredNames) -> None:
    for name in [name for name in names.shapes.keys() - tensors.info.keys() if name.endswith("_proj.bias")]:
        weight, shape = tensors.describe(name.removesuffix("bias") + "weight"), names.shapes[name]
        dtype = TORCH_DTYPES[weight.dtype]
        info = replace(weight, shape=shape, nbytes=math.prod(shape) * dtype.itemsize)
        tensors.put(name, info, partial(torch.zeros, shape, dtype=dtype))


def _check_dtypes(tensors: Tensors, names: StoredNames) -> None:
    for name, info in tensors.info.items():
        if name in names.shapes and info.dtype not in SOURCE_DTYPES:
            raise InputError(
                f"{name} is stored as {info.dtype}, which config.json does not explain. "
                "Give the model's BF16, FP16 or FP32 original."
            )


def _check_mistrals_own(folder: Path, tensors: Tensors) -> None:
    """Mistral publishes both formats in one folder, and vLLM takes its own. A fine-tune may have replaced only one."""
    if not (files := sorted(path.name for path in folder.glob(MISTRALS_OWN))):
        return
    own, usual = (
        TensorFiles(folder, files),
        TensorFiles(folder) if tensors.files[0].endswith(".safetensors") else tensors,
    )
    for theirs, twin in MISTRAL_TWINS.items():
        ours = twin if twin in usual.info else f"language_model.{twin}"
        if (
            theirs in own.info
            and ours in usual.info
            and not torch.equal(own.read(theirs).float(), usual.read(ours).float())
        ):
            raise InputError(
                f"{folder} holds two models: vLLM would load {files[0]}, whose weights are not those of "
                f"{tensors.files[0]}. Remove {MISTRALS_OWN} and params.json if they are the stale ones."
            )
