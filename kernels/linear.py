"""A whole linear layer: round the activations, multiply with float32 sums, scale, add the bias.

Weights are packed once into panels of 32 output rows, and keep their stored size. A token's result is the same
bit for bit whatever else is in its batch, and on any number of threads.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from kiln.kernels import int4
from kiln.kernels.fp8 import FP8, reference_to_fp8
from kiln.kernels.launch import as_rows, launch, raw

PANEL = 32
BLOCK = 128  # side of a block that shares a scale


@dataclass(frozen=True)
class Weight:
    """A matrix as checkpoints hold it, or a stack of them with a leading axis of experts on every tensor."""

    values: Tensor  # [N, K], FP8 or BF16; or [N, K / 8], the int32 words of kernels/int4.py
    # [1, 1], per row [N, 1], or per block [ceil(N / 128), ceil(K / 128)]. For words, BF16 [N, groups]
    scale: Tensor | None = None
    limit: float | None = None  # inputs are rounded to FP8 with this largest value; None leaves them as they are
    input_scale: Tensor | None = None  # one value; None gives each token (maxabs + 1e-8) / limit

    def row_scales(self) -> Tensor:
        """The scales of each row: [..., N, 1], or [..., N, ceil(K / 128)] for blocks."""
        rows, depth = self.values.shape[-2:]
        if self.scale is None:
            return torch.ones(*self.values.shape[:-1], 1, dtype=torch.float32)
        if self.scale.shape[:-2] == self.values.shape[:-2]:
            if self.scale.shape[-2:] in ((1, 1), (rows, 1)):
                return self.scale.float().expand(*self.values.shape[:-1], 1)
            if self.scale.shape[-2:] == (-(-rows // BLOCK), -(-depth // BLOCK)):
                return self.scale.float().repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
        raise ValueError(f"a scale of {list(self.scale.shape)} does not fit a weight of {list(self.values.shape)}")

    def widened(self) -> Tensor:
        """float32 [N, K], with the scales applied."""
        if self.values.dtype == torch.int32 and self.scale is not None:
            return int4.scaled(int4.from_words(self.values), self.scale)
        scales = self.row_scales()
        if scales.shape[-1] > 1:
            scales = scales.repeat_interleave(BLOCK, dim=-1)[:, : self.values.shape[-1]]
        return self.values.float() * scales


@dataclass(frozen=True)
class PackedWeight:
    panels: Tensor  # [matrices, ceil(N / 32), K or K / 8, 32]
    scales: Tensor | None  # [matrices, 1 or ceil(K / 128), N rounded up to 32]. For words, in panels as they are
    input_scales: Tensor | None  # [matrices]
    outputs: int  # N
    limit: float | None

    @cached_property
    def arguments(self) -> tuple[Any, ...]:
        buffers = (None if t is None else raw(t) for t in (self.panels, self.scales, self.input_scales))
        return (*buffers, self.outputs, self.limit or 0)

    def rows(self, ids: Tensor) -> Tensor:
        """Look up rows of an unscaled BF16 matrix, [...] -> [..., K], so that a tied embedding needs no copy."""
        out = torch.empty(*ids.shape, self.panels.shape[2], dtype=torch.bfloat16)
        launch("gather_rows", as_rows(out), ids.flatten().contiguous(), self.panels[0], self.outputs)
        return out


def pack(weight: Weight, *, in_place: bool = False) -> PackedWeight:
    """Arrange a weight in panels. With `in_place`, they may take over `weight.values`, which scrambles that."""
    values = weight.values.detach()
    if values.dtype not in (FP8, torch.bfloat16, torch.int32) or values.ndim not in (2, 3) or not values.numel():
        raise ValueError(f"a weight is an FP8, BF16 or packed matrix, or a stack: {values.dtype} {list(values.shape)}")
    if values.dtype == torch.int32:
        return _pack_words(values, weight.scale)
    outputs, depth = values.shape[-2:]
    padding = -outputs % PANEL

    scales = input_scales = None
    if weight.scale is not None:
        scales = weight.row_scales().detach()
        scales = pad(scales.reshape(-1, *scales.shape[-2:]).mT, (0, padding)).contiguous()
        if not scales.isfinite().all():
            raise ValueError("a weight scale is not finite")
    if weight.input_scale is not None:
        input_scales = weight.input_scale.detach().float().flatten().clone()
        if not ((input_scales > 0) & input_scales.isfinite()).all():
            raise ValueError("an input scale is not positive and finite")

    bits = values.view(torch.uint8 if values.dtype == FP8 else torch.int16).reshape(-1, outputs, depth)
    if padding or not (in_place and bits.is_contiguous()):
        bits = pad(bits, (0, 0, 0, padding)).contiguous()
    for some in bits.view(-1, PANEL, depth).split(64):  # a few panels at a time, to keep the temporary small
        if values.dtype == FP8 and (some & 0x7F).max() == 0x7F:
            raise ValueError("an FP8 weight is NaN")  # the kernel would read it as 480
        some.view(-1, depth, PANEL).copy_(some.mT.clone(memory_format=torch.contiguous_format))
    panels = bits.view(len(bits), -1, depth, PANEL).view(values.dtype)
    return PackedWeight(panels, scales, input_scales, outputs, weight.limit)


def _pack_words(words: Tensor, scale: Tensor | None) -> PackedWeight:
    if scale is None or scale.dtype != torch.bfloat16 or scale.shape[:-1] != words.shape[:-1]:
        raise ValueError(f"4-bit weights of {list(words.shape)} need BF16 scales for each row")
    if not scale.isfinite().all():
        raise ValueError("a weight scale is not finite")

    def in_panels(rows: Tensor) -> Tensor:
        rows = pad(rows.reshape(-1, *rows.shape[-2:]), (0, 0, 0, -rows.shape[-2] % PANEL))
        return rows.unflatten(1, (-1, PANEL)).mT.contiguous()

    panels = in_panels(words)
    for some in panels.flatten(0, 1).split(64):
        some.copy_(int4.kernel_order(some))
    return PackedWeight(panels, in_panels(scale.detach()), None, words.shape[-2], None)


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """[..., K] -> [..., N]. `x` and the result are BF16 or float32; the result has the dtype of `x` by default."""
    rows = as_rows(x)
    out = torch.empty(rows.shape[0], weight.outputs, dtype=dtype or x.dtype)
    launch("linear", out, rows, *weight.arguments, None if bias is None else bias.float())
    return out if x.ndim == 2 else out.view(*x.shape[:-1], weight.outputs)


def stacked_linear(x: Tensor, weight: PackedWeight) -> Tensor:
    """[T, G, K] -> [T, G, N], each group through its own matrix of a packed stack."""
    if x.ndim != 3 or x.shape[1] != len(weight.panels):
        raise ValueError(f"x must be [tokens, {len(weight.panels)}, depth], not {list(x.shape)}")
    out = torch.empty(x.shape[1], x.shape[0], weight.outputs, dtype=x.dtype)
    launch("stacked_linear", as_rows(out), as_rows(x.transpose(0, 1)), *weight.arguments, None)
    return out.transpose(0, 1)


def reference_linear(x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    inputs = x.float()
    if weight.limit is not None:
        scale = weight.input_scale
        if scale is None:
            scale = (inputs.abs().amax(dim=-1, keepdim=True) + 1e-8) / weight.limit
        inputs = reference_to_fp8(inputs, scale, weight.limit).float() * scale
    out = inputs @ weight.widened().T
    return (out if bias is None else out + bias.float()).to(dtype or x.dtype)
