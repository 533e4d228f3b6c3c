"""Make a layer from a bundle compute as a Gaudi would: its weights are rounded already, its inputs not."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from kiln.core.bundle.manifest import read_manifest
from kiln.core.calibration.observers import EXPANDING
from kiln.core.checkpoint.fp8_source import FP8_DTYPES
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.errors import InputError
from kiln.core.models.layers import Experts, Layer
from kiln.core.numerics.devices import DEVICES
from kiln.core.numerics.grid import as_served
from kiln.kernels.attention import Rounding, rounds_sums


class Arithmetic:
    def __init__(self, bundle: Path, model_type: str, *, decodes: bool) -> None:
        """With `decodes`, every token goes through the FP8 cache. A prompt's tokens never do."""
        manifest, self._stored, self._decodes = read_manifest(bundle), TensorFiles(bundle), decodes
        # Halved weights and doubled scales reach about as far on a Gaudi 2 as the given ones do on a Gaudi 3.
        target = "gaudi3" if manifest.launch.beyond_range else manifest.target
        self._limit, self._rounds_sums = DEVICES[target].fp8_max, rounds_sums(target, model_type)

    def apply(self, layer: Layer, module: nn.Module) -> Rounding | None:
        """Hook the roundings into a loaded layer. Returns those of its attention."""
        scales = [self._scale([f"{layer.attention}.{part}_scale"]) or 1.0 for part in "qkv"]
        if self._decodes and layer.latent:
            self._round_input(module.get_submodule(layer.linear(EXPANDING).module), scales[1])
        for linear in (linear for linear in layer.linears if self._is_fp8(f"{linear.members[0]}.weight")):
            scale = self._scale([f"{member}.input_scale" for member in linear.members])
            for part in map(module.get_submodule, linear.modules):
                self._round_input(part, scale)
        if layer.experts:
            self._round_experts(layer.experts, module.get_submodule(layer.experts.module))
        has_cache = self._decodes and layer.attention and not layer.latent
        return Rounding(self._limit, scales[0], scales[1], scales[2], self._rounds_sums) if has_cache else None

    def _round_experts(self, experts: Experts, routed: Any) -> None:
        if any(map(self._is_fp8, experts.stacked)):
            raise InputError("The backend simulated cannot read experts that are stacked in FP8. Use another backend.")
        if not self._is_fp8(f"{experts.members(0)[0]}.weight"):
            return
        names = [[f"{member}.input_scale" for member in experts.members(expert)] for expert in range(experts.count)]
        self._round_input(routed, self._scale([name for own in names for name in own[:-1]]))
        inner = [self._scale(own[-1:]) for own in names]
        routed.round_inner = lambda expert, values: as_served(values, inner[expert], self._limit)

    def _round_input(self, module: nn.Module, scale: float | None) -> None:
        def rounded(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return as_served(arguments[0], scale, self._limit), *arguments[1:]

        module.register_forward_pre_hook(rounded)

    def _is_fp8(self, name: str) -> bool:
        return name in self._stored.info and self._stored.info[name].dtype in FP8_DTYPES

    def _scale(self, names: list[str]) -> float | None:
        """The largest of these, as vLLM takes for what it fuses. None if each token gets its own."""
        return max((float(self._stored.read(name).max()) for name in names if name in self._stored.info), default=None)
