"""Symmetric 4-bit integers with a BF16 scale for each group of a row. Inputs stay in BF16."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kiln.core.checkpoint.finite import finite
from kiln.core.checkpoint.int4_source import PACKED, PACKING
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.quantization.formats.format import WeightFormat
from kiln.kernels.int4 import HIGHEST, LOWEST, PER_WORD, to_words

# Tried for each group: where its largest weight would lie. The grid has a level more below zero than above, so the
# scale takes the sign that puts that weight there, as AutoRound's do.
PEAK_LEVELS = (-7.5, -8, -8.5, -9)
LEAST_SCALE = 2.0**-14  # loaders may cast it to FP16
SEARCHED_VALUES = 1 << 18  # at a time, to stay in a CPU's cache


@dataclass(frozen=True)
class Int4(WeightFormat):
    group_size: int

    label, packing, leaf = "4 bits", PACKING, f"weight{PACKED}"
    rounds_inputs = has_scale_table = False

    @property
    def bytes_per_weight(self) -> float:
        return 0.5 + 2 / self.group_size

    @property
    def column_multiple(self) -> int:
        return self.group_size

    def config(self) -> dict[str, Any]:
        weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "dynamic": False}
        return {"weights": weights | {"group_size": self.group_size}, "input_activations": None}

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        scales = 2 * rows * columns // self.group_size
        return {"weight_scale": scales, "weight_shape": 16, self.leaf: rows * columns // 2}

    def scales(
        self, members: Sequence[str], weight: Tensor, chosen: Mapping[str, Tensor]
    ) -> tuple[Tensor, float | None]:
        return finite(self._search(weight, None), " or ".join(f"{member}.weight" for member in members)), None

    def rescaled(self, weight: Tensor, scale: Tensor, importance: Tensor | None = None) -> Tensor:
        return self._search(weight, importance)

    def smallest(self, scale: Tensor) -> float:
        return LEAST_SCALE * HIGHEST

    def snap(self, values: Tensor) -> Tensor:
        return values.round().clamp_(LOWEST, HIGHEST)

    def turns(self, wanted: Tensor, rounded: Tensor, step: Tensor | None, cost: Tensor) -> Tensor:
        """Those go first that have no choice, being near a level or beyond the last, and those with costly steps."""
        size = (steps := torch.ones_like(wanted) if step is None else step.abs()) * cost
        doubt = (wanted - rounded).abs_().div_(steps).mul_(2)
        return doubt.mul_(doubt <= 1).mul_(size.mean(1, keepdim=True)).div_(size)

    def encode(self, values: Tensor) -> Tensor:
        return to_words(values)

    def beside(self, scale: Tensor, input_scale: float | None, shape: tuple[int, int]) -> dict[str, Tensor]:
        return {"weight_scale": scale.to(torch.bfloat16, copy=True), "weight_shape": torch.tensor(shape)}

    def problems(self, stored: TensorFiles, members: Sequence[str]) -> Iterator[str]:
        for member in members:
            words, names = stored.info[f"{member}.{self.leaf}"], (f"{member}.weight_scale", f"{member}.weight_shape")
            shape = [words.shape[0], words.shape[-1] * PER_WORD]
            if missing := [name for name in names if name not in stored.info]:
                yield f"{missing[0]} is missing"
            elif words.dtype != "I32" or stored.read(names[1]).tolist() != shape:
                yield f"{member}.{self.leaf} is not what {names[1]} says"
            elif stored.info[names[0]].shape != (shape[0], shape[1] // self.group_size):
                yield f"{names[0]} does not have a scale for each group of {self.group_size}"
            elif not ((scale := stored.read(names[0])).isfinite() & (scale != 0)).all():
                yield f"{names[0]} holds 0, NaN or infinity"

    def _search(self, weight: Tensor, importance: Tensor | None) -> Tensor:
        height = max(SEARCHED_VALUES // weight.shape[1], 1) if weight.is_cpu else len(weight)
        weights = 1 if importance is None else importance.reshape(-1, self.group_size)
        return torch.cat([self._best_scales(rows.float(), weights) for rows in weight.split(height)])

    def _best_scales(self, rows: Tensor, importance: Tensor | int) -> Tensor:
        groups = rows.unflatten(1, (-1, self.group_size))
        low, high = groups.amin(-1), groups.amax(-1)
        tried = torch.stack([torch.where(high > -low, high, low) / level for level in PEAK_LEVELS])
        tried = tried.abs().clamp_min_(LEAST_SCALE).copysign_(tried).bfloat16().float()
        errors = []
        for scale in tried:
            wanted = groups / scale[..., None]
            errors.append(self.snap(wanted).sub_(wanted).square_().mul_(importance).sum(-1) * scale.square())
        return tried.gather(0, torch.stack(errors, -1).argmin(-1)[None])[0]
