"""One rank's share of a checkpoint, cut from it as it is asked for."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from kiln.core.checkpoint.deepseek.catalog import TensorSource
from kiln.core.checkpoint.deepseek.names import Shape
from kiln.core.checkpoint.deepseek.plan import Spec, Specs
from kiln.core.checkpoint.finite import finite
from kiln.core.checkpoint.tensors import TORCH_DTYPES
from kiln.core.errors import InputError
from kiln.kernels.mxfp4 import decode_e8m0, interleave_codes, interleave_scales

PIECE_BYTES = 16 << 20
NAN_EXPONENT = 255
NAN_CODE = 0x7F


class RankWeights(Protocol):
    """What a rank holds, whether in a file of its own or still in the source."""

    specs: Specs

    def tensor(self, name: str) -> Tensor: ...


class SourceShare:
    def __init__(self, source: TensorSource, specs: Specs, block: Shape, tp: int, rank: int) -> None:
        """`block` is that of the source's FP8 scales."""
        self.specs = specs
        self._source, self._block, self._tp, self._rank = source, block, tp, rank

    def tensor(self, name: str) -> Tensor:
        spec = self.specs[name]
        pieces = [piece.reshape(-1).view(torch.uint8) for piece in self.pieces(name)]
        return torch.cat(pieces).view(TORCH_DTYPES[spec.dtype]).view(spec.shape)

    def pieces(self, name: str) -> Iterator[Tensor]:
        """Yield a tensor's bytes in order. NaN and infinity are refused."""
        spec = self.specs[name]
        if spec.source is None:
            yield from self._experts(name, spec)
        elif spec.block:
            yield self._scale_grid(spec.source, spec, spec.block)
        else:
            first = self._rank * spec.shape[0] if spec.tp_axis == 0 else 0
            for rows in row_pieces(self._source, spec.source, first, spec.shape[0] if spec.shape else 1):
                yield checked(rows.chunk(self._tp, 1)[self._rank] if spec.tp_axis == 1 else rows, spec.source)

    def _scale_grid(self, source: str, spec: Spec, block: Shape) -> Tensor:
        grid = self._source.rows(source)
        if (axis := spec.tp_axis) is not None:
            cells = torch.arange(self._rank * spec.shape[axis], (self._rank + 1) * spec.shape[axis])
            grid = grid.index_select(axis, cells * block[axis] // self._block[axis])
        if not (decode_scales(grid).isfinite() & (decode_scales(grid) >= 0)).all():
            raise _damaged(source)
        return grid

    def _experts(self, name: str, spec: Spec) -> Iterator[Tensor]:
        prefix, _, leaf = name.rpartition(".")
        parts, axis = (("w1", "w3"), 0) if leaf.startswith("w13") else (("w2",), 1)
        for matrix in (f"{prefix}.{expert}.{part}" for expert in range(spec.shape[0]) for part in parts):
            if leaf.endswith("q16"):
                yield interleave_codes(self._source.rows(f"{matrix}.weight").chunk(self._tp, axis)[self._rank])
                continue
            exponents = self._source.rows(f"{matrix}.scale").chunk(self._tp, axis)[self._rank]
            if exponents.max() == NAN_EXPONENT:
                raise _damaged(f"{matrix}.scale")
            yield interleave_scales(exponents)


def row_pieces(source: TensorSource, name: str, first: int, count: int) -> Iterator[Tensor]:
    info = source.info[name]
    step = max(1, PIECE_BYTES * info.shape[0] // info.nbytes) if info.shape and info.nbytes else max(count, 1)
    for start in range(first, first + count, step):
        yield source.rows(name, start, min(start + step, first + count))


def checked(values: Tensor, name: str) -> Tensor:
    """Return `values`, unless they hold NaN or infinity."""
    if values.dtype == torch.float8_e4m3fn and values.numel() and (values.view(torch.uint8) & 0x7F).max() == NAN_CODE:
        raise _damaged(name)
    return finite(values, name)


def decode_scales(grid: Tensor) -> Tensor:
    return decode_e8m0(grid) if grid.dtype == torch.uint8 else grid.float()


def dequantize_blocks(codes: Tensor, grid: Tensor, block: Shape, first_row: int = 0) -> Tensor:
    """Dequantize some rows of a block FP8 matrix to float32. Blocks at the edges may be ragged."""
    by_row = decode_scales(grid)[torch.arange(first_row, first_row + len(codes)) // block[0]]
    # A lookup is faster than torch's cast.
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    decoded = values.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)
    return decoded.mul_(by_row.repeat_interleave(block[1], dim=1)[:, : codes.shape[1]])


def _damaged(name: str) -> InputError:
    return InputError(f"{name} holds NaN or infinity. The checkpoint is damaged: fetch it again.")
