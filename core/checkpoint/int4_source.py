"""Read a checkpoint with 4-bit weights as if they were BF16. That is for judging it, and never for quantizing it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from kiln.core.checkpoint.fp8_source import DequantizedTensors, weight_groups, weight_schemes
from kiln.core.errors import InputError
from kiln.kernels.int4 import PER_WORD, from_words, scaled

PACKING, PACKED = "pack-quantized", "_packed"


def has_four_bits(quantization: dict[str, Any]) -> bool:
    return any((one.get("type"), one.get("num_bits")) == ("int", 4) for one in weight_schemes(quantization))


def is_plain_int4(weights: Mapping[str, Any], inputs: object) -> bool:
    """Symmetric, in the columns' own order, and with BF16 inputs. Older configs ask for g_idx with `actorder: true`."""
    is_in_order = str(weights.get("actorder") or "weight").lower() in ("weight", "static")
    return _kind(weights) == ("int", 4, True) and is_in_order and not inputs


def is_plain(quantization: dict[str, Any]) -> bool:
    """Whether it is in compressed-tensors' format, and has only FP8, or plain 4 bits that are packed into words."""

    def is_known(group: dict[str, Any]) -> bool:
        weights, is_packed = group["weights"], (group.get("format") or quantization.get("format")) == PACKING
        return _kind(weights) == ("float", 8, True) or (
            is_packed and is_plain_int4(weights, group.get("input_activations"))
        )

    groups = weight_groups(quantization)
    return bool(groups) and all(map(is_known, groups)) and not quantization.get("transform_config")


def _kind(weights: Mapping[str, Any]) -> tuple[object, ...]:
    return weights.get("type"), weights.get("num_bits"), weights.get("symmetric", True)


class UnpackedTensors(DequantizedTensors):
    """Each weight is rounded to BF16 with its scale applied, as a Gaudi widens it."""

    def __init__(self, folder: Path, quantization: dict[str, Any]) -> None:
        if not is_plain(quantization):
            raise InputError(
                f"Kiln reads symmetric 4-bit weights in the format {PACKING}, with BF16 inputs and without g_idx, "
                f"and {folder} has others. Judge it with --backend hpu or emulated."
            )
        super().__init__(folder, quantization)
        self._packed = {name.removesuffix(PACKED) for name in self.info if name.endswith(f".weight{PACKED}")}
        for name in self._packed:
            words, _ = self.info.pop(name + PACKED), self.describe(f"{name}_scale")
            shape = (words.shape[0], words.shape[-1] * PER_WORD)
            self.info[name] = replace(words, dtype="BF16", shape=shape, nbytes=4 * words.nbytes)
            del self.info[f"{name}_scale"]
            self.info.pop(f"{name}_shape", None)

    def read_rows(self, name: str, start: int, stop: int | None) -> Tensor:
        if name not in self._packed:
            return super().read_rows(name, start, stop)
        words, scale = (self._stored.read_rows(name + suffix, start, stop) for suffix in (PACKED, "_scale"))
        return scaled(from_words(words), scale.bfloat16()).bfloat16()
