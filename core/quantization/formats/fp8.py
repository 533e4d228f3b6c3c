"""E4M3 weights with a scale for the tensor or for each row, whose inputs are rounded to FP8 too."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.numerics.devices import DeviceProfile
from kiln.core.numerics.grid import SMALLEST_NORMAL, through_fp8
from kiln.core.numerics.scale_methods import ScaleMethod
from kiln.core.quantization.formats.format import WeightFormat
from kiln.kernels.fp8 import FP8, to_fp8
from kiln.kernels.maxabs import column_maxabs


def fp8_args(strategy: str, dynamic: bool = False) -> dict[str, Any]:
    return {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy, "dynamic": dynamic}


@dataclass(frozen=True)
class Fp8(WeightFormat):
    method: ScaleMethod
    device: DeviceProfile
    block: tuple[int, ...] | None = None  # of a source's own scales, which a bundle may keep

    label, packing, leaf = "FP8", "float-quantized", "weight"
    rounds_inputs = has_scale_table = True

    @property
    def bytes_per_weight(self) -> float:
        return 1

    def config(self) -> dict[str, Any]:
        inputs = fp8_args("token", dynamic=True) if self.method.dynamic else fp8_args("tensor")
        return {"weights": fp8_args("channel" if self.method.per_row else "tensor"), "input_activations": inputs}

    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        scales = {"weight_scale": 4 * rows if self.method.per_row else 4}
        return scales | ({} if self.method.dynamic else {"input_scale": 4}) | {self.leaf: rows * columns}

    def scales(
        self, members: Sequence[str], weight: Tensor, chosen: Mapping[str, Tensor]
    ) -> tuple[Tensor, float | None]:
        parts = [chosen[f"{member}.weight_scale"] for member in members]
        input_scale = None if self.method.dynamic else float(chosen[f"{members[0]}.input_scale"])
        return (torch.cat(parts) if self.method.per_row else parts[0]).to(weight.device), input_scale

    def rescaled(self, weight: Tensor, scale: Tensor, importance: Tensor | None = None) -> Tensor:
        """One for a whole tensor stays as long as the values fit."""
        if self.method.per_row:
            return self.method.weight_scale(weight.cpu(), self.device).to(weight.device)
        peak = float(column_maxabs(weight).max())
        if peak <= float(scale) * self.device.fp8_max:
            return scale
        # Intel's rule leaves a factor of 2 unused, which weights do not need.
        return torch.full_like(scale, self.method.weight_scale_from_maxabs(0.51 * peak, self.device))

    def smallest(self, scale: Tensor) -> float:
        return SMALLEST_NORMAL * float(scale.max())

    def snap(self, values: Tensor) -> Tensor:
        return through_fp8(values, 1.0, self.device.fp8_max)

    def turns(self, wanted: Tensor, rounded: Tensor, step: Tensor | None, cost: Tensor) -> Tensor:
        """The largest go first, since FP8's step grows with the value."""
        size = wanted.abs().mul_(cost)
        return size.mul_(-0.5 / (size.mean(1, keepdim=True) + 1e-30)).exp_()

    def nearest(self, weight: Tensor, scale: Tensor) -> Tensor:
        return through_fp8(weight, scale if scale.ndim == 2 else float(scale), self.device.fp8_max)

    def encode(self, values: Tensor) -> Tensor:
        return to_fp8(values.contiguous(), 1.0, self.device.fp8_max)

    def encode_nearest(self, weight: Tensor, scale: Tensor) -> Tensor:
        return to_fp8(weight, scale, self.device.fp8_max)

    def beside(self, scale: Tensor, input_scale: float | None, shape: tuple[int, int]) -> dict[str, Tensor]:
        inputs = {} if input_scale is None else {"input_scale": torch.tensor([input_scale])}
        return {"weight_scale": scale.clone()} | inputs

    def problems(self, stored: TensorFiles, members: Sequence[str]) -> Iterator[str]:
        yield from (found := [problem for member in members for problem in self._member_problems(stored, member)])
        shared = {"weight_scale": not self.method.per_row, "input_scale": not self.method.dynamic}
        for kind in (kind for kind, is_shared in shared.items() if is_shared and not found):
            if len({float(stored.read(f"{member}.{kind}")) for member in members}) > 1:
                yield f"{' and '.join(members)} are fused, but differ in {kind}"

    def scale_problems(self, stored: TensorFiles, name: str, shape: tuple[int, ...] = (1,)) -> Iterator[str]:
        rounding = self.method.weight if name.endswith(".weight_scale") else self.method.activation
        if (info := stored.info.get(name)) is None:
            yield f"{name} is missing"
        elif (info.dtype, info.shape) != ("F32", shape):
            yield f"{name} is {info.dtype} {list(info.shape)}, not F32 {list(shape)}"
        elif not ((scale := stored.read(name)).isfinite() & (scale > 0)).all():
            yield f"{name} is not a positive, finite number"
        elif rounding == "hw_aligned" and float(scale) not in self.device.aligned_scales:
            yield f"{name} is {float(scale):g}, which is not aligned on {self.device.label}"

    def _member_problems(self, stored: TensorFiles, member: str) -> Iterator[str]:
        info = stored.info[name := f"{member}.weight"]
        if info.dtype != "F8_E4M3":
            yield f"{name} is stored as {info.dtype}, against what config.json says"
            return
        # Without its sign bit, a code's order is its magnitude's; NaN is the last code.
        largest = torch.tensor(self.device.fp8_max).to(FP8).view(torch.uint8)
        if (stored.read(name).view(torch.uint8) & 0x7F).max() > largest:
            yield f"{name} holds NaN, or a value above {self.device.fp8_max:g}"
        shape: tuple[int, ...] = (info.shape[0], 1) if self.method.per_row else (1,)
        if self.block:
            shape = tuple(-(-size // side) for size, side in zip(info.shape, self.block, strict=True))
        yield from self.scale_problems(stored, f"{member}.weight_scale", shape)
        if not self.method.dynamic:
            yield from self.scale_problems(stored, f"{member}.input_scale")
