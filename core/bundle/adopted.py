"""A checkpoint that another tool quantized, kept as a bundle: a copy of its files, with a manifest."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from kiln.core.bundle.compressed.kind import CompressedTensors
from kiln.core.bundle.manifest import Manifest
from kiln.core.checkpoint.files import CHAT_TEMPLATES, COMPANION_FILES, WEIGHTS_INDEX, read_json_object
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.disk.files import atomic_folder, folder_sha256
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.progress import Progress, no_progress
from kiln.core.recipe import Quantization

SHAPE_KEYS = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


class Adopted(CompressedTensors):
    """Kiln never writes this kind, and knows nothing of how its scales were chosen."""

    name, has_own_scales = "adopted", False

    def takes(self, architecture: Architecture, config: Quantization) -> bool:
        return False

    def find_problems(self, folder: Path, manifest: Manifest, progress: Progress) -> list[str]:
        return []  # its values were checked as it was adopted, and its hashes hold


def is_quantized_checkpoint(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and isinstance(read_json_object(config).get("quantization_config"), dict)


def check_same_shape(folder: Path, original: dict[str, Any]) -> None:
    config = read_json_object(folder / "config.json")
    config, original = (
        one | (one.get("text_config") or {}) | {"model_type": one.get("model_type")} for one in (config, original)
    )
    if key := next((key for key in SHAPE_KEYS if config.get(key) != original.get(key)), None):
        raise InputError(f"{folder} was not made from this model: its {key} differs. Name its original with --model.")


def files_to_adopt(folder: Path) -> list[str]:
    """What vLLM loads, and the licence. Code and pickles stay behind."""
    patterns = ("config.json", WEIGHTS_INDEX, "*.safetensors", CHAT_TEMPLATES, *COMPANION_FILES)
    return sorted({path.relative_to(folder).as_posix() for pattern in patterns for path in folder.glob(pattern)})


def largest_fp8_value(folder: Path, progress: Progress = no_progress) -> float:
    """Also refuses values that no engine could use."""
    return max(_checked_peaks(TensorFiles(folder), folder, progress), default=0.0)


def _checked_peaks(tensors: TensorFiles, folder: Path, progress: Progress) -> Iterator[float]:
    for done, name in enumerate(tensors.info):
        progress(done, len(tensors.info), "tensors checked")
        if (tensor := tensors.read(name)).dtype == torch.float8_e4m3fn and tensor.numel():
            # Without its sign, a larger code is a larger value, and the largest is NaN.
            peak = (tensor.view(torch.uint8) & 0x7F).max().view(tensor.dtype).float()
            if peak.isnan():
                raise InputError(f"{folder}: {name} holds NaN. Quantize the model again.")
            yield float(peak)
        elif tensor.dtype in (torch.float8_e5m2, torch.float8_e4m3fnuz):
            raise InputError(f"{folder}: {name} is {tensor.dtype}, which vllm-gaudi does not load. Use float8_e4m3fn.")
        elif name.endswith(("_scale", "_scale_inv")) and not (tensor.float().isfinite() & (tensor != 0)).all():
            raise InputError(f"{folder}: {name} has a scale that is 0 or not finite. Quantize the model again.")


def write_adopted(source: Path, digests: dict[str, str], folder: Path, manifest: Manifest) -> None:
    """Copy, and never link: a later change to the user's files must not reach a release."""
    with atomic_folder(folder) as scratch:
        for name in digests:
            (scratch / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, scratch / name)
        if folder_sha256(scratch) != digests:
            raise InputError(f"{source} changed while it was copied. Wait until it is written, and run this again.")
        manifest.model_copy(update={"files": digests}).write(scratch)
