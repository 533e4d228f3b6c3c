"""The files of a checkpoint's folder, and which of them vLLM would load."""

import json
from pathlib import Path
from typing import Any

from kiln.core.disk.files import read_bytes
from kiln.core.errors import InputError

MAX_JSON_BYTES = 64 << 20
SINGLE_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
PICKLED_FILE = "pytorch_model.bin"
PICKLED_INDEX = "pytorch_model.bin.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MISTRALS_OWN = "consolidated*.safetensors"
MAX_WEIGHT_FILES = 10_000
# Copied into a bundle as they are.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tokenizer.model.v3",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
COMPANION_FILES = (
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    "generation_config.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
    "USE_POLICY.md",
)
CHAT_TEMPLATES = "additional_chat_templates/*.jinja"


def weight_files(folder: Path) -> list[str]:
    """Those of the index, or without one all. Pickles count only if there are no safetensors."""
    for index, pattern in ((WEIGHTS_INDEX, "*.safetensors"), (PICKLED_INDEX, "pytorch_model*.bin")):
        present = {path.name for path in folder.glob(pattern) if not path.match(MISTRALS_OWN)} - set(ADAPTER_FILES)
        present = {name for name in present if not name.startswith(".")}  # such as macOS's ._ files
        if len(present) > MAX_WEIGHT_FILES:
            raise InputError(f"{folder} has over {MAX_WEIGHT_FILES:,} files of weights. Save it in larger shards.")
        indexed = set(read_weight_map(folder, index).values())
        if present and (missing := indexed - present):
            cure = "Copy that file too" if indexed & present else f"If {min(present)} is the model, remove the index"
            raise InputError(f"{folder / index} names {min(missing)}, which is not there. {cure}.")
        if present:
            return sorted(indexed or present)
    return []


def has_processor(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PROCESSOR_FILES[:2])


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def companions_in(folder: Path) -> list[str]:
    templates = sorted(path.relative_to(folder).as_posix() for path in folder.glob(CHAT_TEMPLATES))
    return [name for name in (*COMPANION_FILES, *templates) if (folder / name).is_file()]


def read_weight_map(folder: Path, name: str = WEIGHTS_INDEX) -> dict[str, str]:
    """Tensor -> shard. Empty for a checkpoint without an index."""
    if not (index := folder / name).exists():
        return {}
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map. Restore the file from its source, or remove it.")
    for file in weight_map.values():
        if not isinstance(file, str) or Path(file).name != file or file in ("", "..") or "\0" in file:
            raise InputError(f"{index} names {file!r}, which is not a file in its own folder. Correct or remove it.")
    return weight_map


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Restore the file from its source.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file from its source.")
    return value
