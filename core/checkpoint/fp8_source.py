"""Read sources that are quantized already: FP8 and MXFP4 ones as if they were BF16. The rest are refused."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kiln.core.checkpoint.mxfp4_source import WidenedExperts
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.errors import InputError

FP8_DTYPES = ("F8_E4M3", "F8_E5M2")
WEIGHTS = ("weight", "gate_up_proj", "down_proj")  # the last two are stacks of experts
# Despite its name, the second multiplies the stored values just as the first does.
SCALE_SUFFIXES = ("_scale", "_scale_inv")
# These describe the source's own quantization, which Kiln's replaces.
OTHER_SCALES = (
    "input_scale",
    "input_scale_ub",
    "output_scale",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
)
ZERO_POINTS = ("weight_zero_point", "input_zero_point", "k_zero_point", "v_zero_point")


def check_source_quantization(quantization: Any) -> None:
    described = quantization if isinstance(quantization, dict) else {}
    method = str(described.get("quant_method")).lower()
    if method == "compressed-tensors":
        if described.get("transform_config"):
            raise InputError("The model's weights are rotated (transform_config). Give its BF16 original.")
        kinds = {(weights.get("type"), weights.get("num_bits")) for weights in weight_schemes(described)}
        if not (others := kinds - {("float", 8)}):
            return
        method += ", " + " and ".join(sorted(f"{kind}{bits}" for kind, bits in others))
    elif method in ("fp8", "fbgemm_fp8", "mxfp4") or (method, described.get("quant_algo")) == ("modelopt", "FP8"):
        return
    raise InputError(
        f"The model is already quantized ({method.upper() if method in ('awq', 'gptq') else method}), and the "
        "precision that Kiln needs is lost. Give the BF16, FP16, FP32 or FP8 checkpoint that it was made from."
    )


def dequantized(folder: Path, quantization: dict[str, Any]) -> TensorFiles:
    is_mxfp4 = str(quantization.get("quant_method")).lower() == "mxfp4"
    return WidenedExperts(folder) if is_mxfp4 else DequantizedTensors(folder, quantization)


def source_block(quantization: dict[str, Any]) -> tuple[int, ...] | None:
    blocks = [quantization.get("weight_block_size")]
    blocks += [weights.get("block_structure") for weights in weight_schemes(quantization)]
    return next((tuple(block) for block in blocks if isinstance(block, list) and len(block) == 2), None)


def weight_groups(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of compressed-tensors' `config_groups` that quantize weights."""
    groups = quantization.get("config_groups")
    if not isinstance(groups, dict):
        return []
    return [group for group in groups.values() if isinstance(group, dict) and isinstance(group.get("weights"), dict)]


def weight_schemes(quantization: dict[str, Any]) -> list[dict[str, Any]]:
    return [group["weights"] for group in weight_groups(quantization)]


class DequantizedTensors(TensorFiles):
    """An FP8 checkpoint in which each weight appears as BF16, multiplied by its scales, which are hidden."""

    def __init__(self, folder: Path, quantization: dict[str, Any]) -> None:
        super().__init__(folder)
        self._stored = TensorFiles(folder)
        self._block = source_block(quantization)
        self._scale_of: dict[str, str] = {}
        for name, info in self._stored.info.items():
            leaf = name.rpartition(".")[2]
            if leaf in ZERO_POINTS and self._stored.read(name).float().any():
                raise InputError(f"{name} is not zero, and Kiln reads symmetric FP8 only. Give the BF16 original.")
            if leaf in (*OTHER_SCALES, *ZERO_POINTS):
                del self.info[name]
            elif info.dtype in FP8_DTYPES and leaf in WEIGHTS:
                self._scale_of[name] = self._find_scale(name)
                self.info[name] = replace(info, dtype="BF16", nbytes=2 * info.nbytes)
        for scale in self._scale_of.values():
            del self.info[scale]

    def read_rows(self, name: str, start: int, stop: int | None) -> Tensor:
        codes = self._stored.read_rows(name, start, stop)
        if name not in self._scale_of:
            return codes
        shape = self.info[name].shape
        scale = self._scale_grid(name)
        for axis, (size, cells) in enumerate(zip(shape, scale.shape, strict=True)):
            if cells > 1:
                positions = torch.arange(start, start + len(codes)) if axis == 0 else torch.arange(size)
                scale = scale.index_select(axis, positions // self._cell_size(name, axis, cells))
        return codes.float().mul_(scale).bfloat16()

    @property
    def fp8_weights(self) -> list[str]:
        return sorted(self._scale_of)

    def blocks(self, name: str) -> tuple[Tensor, Tensor]:
        """One of `fp8_weights` as it is stored: E4M3 codes, and a float32 scale for each block."""
        codes, grid = self._stored.read(name), self._scale_grid(name)
        expected = [-(-size // side) for size, side in zip(codes.shape, self._block or (), strict=False)]
        if codes.dtype != torch.float8_e4m3fn or list(grid.shape) != expected:
            raise InputError(f"{name} is not E4M3 in the blocks that config.json gives. Fetch the checkpoint again.")
        return codes, grid

    def _find_scale(self, name: str) -> str:
        for suffix in SCALE_SUFFIXES:
            if (scale := name + suffix) in self._stored.info:
                return scale
        raise InputError(f"{name} is FP8, but {self.folder} has no weight_scale for it. Fetch the checkpoint again.")

    def _scale_grid(self, name: str) -> Tensor:
        """The scales, with as many axes as their weight."""
        stored, axes = self._stored.read(self._scale_of[name]), len(self.info[name].shape)
        scale = (stored.float() - 127).exp2() if stored.dtype == torch.uint8 else stored.float()  # bytes are E8M0
        if scale.ndim > axes or not (scale.isfinite() & (scale >= 0)).all():
            raise InputError(f"{self._scale_of[name]} is not a valid scale for its weight. Fetch the checkpoint again.")
        return scale.reshape(*scale.shape, *[1] * (axes - scale.ndim))

    def _cell_size(self, name: str, axis: int, cells: int) -> int:
        """How many positions along `axis` share a scale. The last block may be ragged, so the config must say."""
        shape = self.info[name].shape
        if cells == shape[axis]:
            return 1
        from_end = axis - len(shape)
        block = self._block[from_end] if self._block and from_end >= -2 else None
        if isinstance(block, int) and block > 0 and cells == -(-shape[axis] // block):
            return block
        raise InputError(
            f"{self._scale_of[name]} has shape {list(self._stored.info[self._scale_of[name]].shape)}, which does not "
            f"fit a weight of {list(shape)} by tensor, by row, or by the block size in config.json. Fetch it again."
        )
