"""One worker's weights, from a bundle's rank file or cut from a published checkpoint, ready to compute with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from kiln.core.bundle.deepseek_v4.sidecars import sidecar_matrix
from kiln.core.bundle.manifest import is_bundle
from kiln.core.checkpoint.deepseek.catalog import TensorSource
from kiln.core.checkpoint.deepseek.names import scale_of
from kiln.core.checkpoint.deepseek.plan import plan_stages
from kiln.core.checkpoint.deepseek.prepared import PREPARED, Prepared, StoredTensors
from kiln.core.checkpoint.deepseek.shares import RankWeights, SourceShare, decode_scales, dequantize_blocks
from kiln.core.errors import InputError
from kiln.core.models.deepseek_v4 import V4Checkpoint
from kiln.kernels import mxfp4
from kiln.kernels.fp8 import FP8
from kiln.kernels.linear import BLOCK, Weight, linear, stacked_linear
from kiln.serving.cpu.memory import pack_for_serving


@dataclass(frozen=True)
class Place:
    """A worker among its peers. Both collectives are over the ranks of its stage."""

    tp: int = 1
    rank: int = 0
    pp: int = 1
    stage: int = 0
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x
    all_gather: Callable[[Tensor], Tensor] = lambda x: x  # along the last axis


class Matrix:
    """A linear layer, or with three axes one for each group. Float32 weights, which no kernel takes, go to torch."""

    def __init__(self, weight: Weight) -> None:
        self._values = weight.values if weight.values.dtype == torch.float32 else None
        if self._values is None:
            self._packed = pack_for_serving(replace(weight, values=weight.values.clone()))

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if self._values is not None:
            return torch.einsum("t...k,...nk->t...n", x, self._values)
        return stacked_linear(x, self._packed) if x.ndim == 3 else linear(x, self._packed, dtype=dtype)


class Weights:
    def __init__(self, folder: Path, place: Place, dtype: torch.dtype, limit: float) -> None:
        """Only a bundle in BF16 rounds activations and caches, to `limit`. All else is as the model defines it."""
        self.folder, self.place, self.dtype = folder, place, dtype
        self.limit = limit if is_bundle(folder) and dtype == torch.bfloat16 else None
        self._sidecars: dict[str, StoredTensors] = {}
        self._share: RankWeights
        self.tables: TensorSource | None
        if is_bundle(folder):
            prepared = Prepared(folder / PREPARED)
            if (prepared.tp, prepared.pp) != (place.tp, place.pp):
                raise InputError(f"{folder} is cut for --tp {prepared.tp} --pp {prepared.pp}. Serve it at those sizes.")
            self.config, self.tables = prepared.config, prepared.engram_tables()
            self._share = prepared.rank(place.stage, place.rank)
            self._sidecars = {name: file for file in prepared.sidecars(place.stage, place.rank) for name in file.info}
        else:
            checkpoint = V4Checkpoint(folder)
            checkpoint.architecture.check_parallel_size(place.tp, False, place.pp)
            self.config, self.tables = checkpoint.architecture.config, checkpoint.catalog
            specs = plan_stages(checkpoint.catalog, place.tp, place.pp)[place.stage]
            self._share = SourceShare(checkpoint.catalog, specs, self.config.weight_block_size, place.tp, place.rank)

    def __contains__(self, name: str) -> bool:
        return name in self._share.specs

    def stored(self, name: str) -> Tensor:
        return self._share.tensor(name)

    def float32(self, name: str) -> Tensor:
        return self.stored(name).to(torch.float32, copy=True)

    def norm(self, name: str) -> Callable[[Tensor], Tensor]:
        weight, epsilon = self.float32(f"{name}.weight"), self.config.rms_norm_eps
        return lambda x: (unit_rms(x, epsilon) * weight).to(self.dtype)

    def matrix(self, name: str, groups: int | None = None) -> Matrix:
        name = f"{name}.weight"
        values, scale = (
            sidecar_matrix(self._sidecars[name], name) if name in self._sidecars else (self.stored(name), None)
        )
        limit = self.limit if values.dtype == FP8 else None
        if values.dtype == FP8 and scale is None:
            grid, block = self.stored(scale_of(name)), self._share.specs[scale_of(name)].block
            assert block, "the plan gives every FP8 matrix its block"
            if block == (BLOCK, BLOCK) and not (groups and len(values) // groups % BLOCK):
                scale = decode_scales(grid)
            else:  # the kernel has no other block; under E8M0 scales, BF16 holds the values exactly
                values = dequantize_blocks(values, grid, block)
        if values.dtype != FP8:
            narrow = values.bfloat16()
            values = narrow if self.dtype == torch.bfloat16 or (narrow == values).all() else values.float()
        if groups:
            values, scale = (
                values.unflatten(0, (groups, -1)),
                None if scale is None else scale.unflatten(0, (groups, -1)),
            )
        return Matrix(Weight(values, scale, limit))

    def packed_experts(self, name: str) -> mxfp4.Mxfp4Stack:
        """The experts' MXFP4 matrices. From a rank file, these are its own pages: nothing is copied."""
        codes, scales = self.stored(f"{name}_q16").view(torch.uint8), self.stored(f"{name}_s16")
        return mxfp4.Mxfp4Stack(*(part.unflatten(2, (-1, mxfp4.BLOCK)) for part in (codes, scales)))


def unit_rms(x: Tensor, epsilon: float) -> Tensor:
    """`x` over its root mean square, in float32."""
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
