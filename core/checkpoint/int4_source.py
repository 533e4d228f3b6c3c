"""Read a checkpoint with 4-bit weights as if they were BF16. That is for judging it, and never for quantizing it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from kiln.core.checkpoint.fp8_source import DequantizedTensors, weight_schemes
from kiln.core.errors import InputError
from kiln.kernels.int4 import PER_WORD, from_words, scaled

PACKED = "_packed"


def has_four_bits(quantization: dict[str, Any]) -> bool:
    return any((one.get("type"), one.get("num_bits")) == ("int", 4) for one in weight_schemes(quantization))


def is_plain(quantization: dict[str, Any]) -> bool:
    """Whether it is in compressed-tensors' format, and has only FP8, or symmetric 4 bits in the columns' own order."""
    kinds = [
        (one.get("type"), one.get("num_bits"), one.get("symmetric", True), one.get("actorder") in ("group", "dynamic"))
        for one in weight_schemes(quantization)
    ]
    rounded = [
        group.get("input_activations")
        for group in (quantization.get("config_groups") or {}).values()
        if (group.get("weights") or {}).get("type") == "int"
    ]
    is_known = set(kinds) <= {("float", 8, True, False), ("int", 4, True, False)}
    return bool(kinds) and is_known and not any(rounded) and not quantization.get("transform_config")


class UnpackedTensors(DequantizedTensors):
    """Each weight is rounded to BF16 with its scale applied, as a Gaudi widens it."""

    def __init__(self, folder: Path, quantization: dict[str, Any]) -> None:
        if not is_plain(quantization):
            raise InputError(f"Kiln reads symmetric 4-bit weights with BF16 inputs, and {folder} has others.")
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
