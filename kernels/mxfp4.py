"""A whole layer of clamped SwiGLU experts, computed from MXFP4 weights that are never dequantized in memory.

A checkpoint holds a matrix as bytes [N, K / 2], the even column in the low half of each, and one E8M0 scale for every
32 columns. The operator reads the order that the 1Cat fork prepares for Gaudi (its Q16 and S16), which suits a CPU's
vectors just as well. So a rank file is mapped and used as it lies on disk.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from kiln.kernels.fp8 import reference_to_fp8
from kiln.kernels.launch import as_rows, launch

BLOCK = 128  # rows whose bytes lie side by side; both axes are padded to a multiple of it
GROUP = 32  # columns that share a scale
E8M0_BIAS = 127
LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Mxfp4Stack:
    """One matrix for each expert. Gate and up are padded each on its own, and then stacked, gate first."""

    codes: Tensor  # uint8 [E, N / 128, K / 2, 128]
    scales: Tensor  # BF16 [E, N / 128, K / 32, 128]

    def matrix(self, expert: int) -> Tensor:
        """One expert's matrix in float32, with its padding."""
        return dequantize_mxfp4(deinterleave(self.codes[expert]), scale_bytes(self.scales[expert]))


def decode_e8m0(exponents: Tensor) -> Tensor:
    """E8M0 bytes as float32: c stands for 2^(c - 127), and 255 for NaN."""
    return exponents.view(torch.float8_e8m0fnu).float()


def dequantize_mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    """uint8 [N, K / 2] and [N, K / 32], as checkpoints hold them -> float32 [N, K]."""
    levels = torch.tensor([*LEVELS, *(-level for level in LEVELS)], dtype=torch.float32)
    pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], dim=1)  # by byte
    values = pairs.index_select(0, codes.flatten().int()).view(*exponents.shape, GROUP)
    return values.mul_(decode_e8m0(exponents)[..., None]).flatten(1)


def interleave_codes(codes: Tensor) -> Tensor:
    """uint8 [N, K / 2] -> one matrix of `Mxfp4Stack.codes`."""
    return _interleave(codes, BLOCK // 2, 0)


def interleave_scales(exponents: Tensor) -> Tensor:
    """uint8 [N, K / 32] -> one matrix of `Mxfp4Stack.scales`. The byte becomes a BF16's exponent, so 0 reads as 0."""
    return (_interleave(exponents, BLOCK // GROUP, E8M0_BIAS).to(torch.int16) << 7).view(torch.bfloat16)


def deinterleave(blocks: Tensor) -> Tensor:
    """[N / 128, columns, 128] -> [N, columns]."""
    return blocks.mT.flatten(0, 1)


def scale_bytes(scales: Tensor) -> Tensor:
    """The reverse of `interleave_scales`, with the padding left on."""
    return deinterleave(scales.view(torch.int16) >> 7).to(torch.uint8)


def mix_mxfp4_experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    gate_up: Mxfp4Stack,
    down: Mxfp4Stack,
    clamp: float,
    limit: float | None = None,
) -> Tensor:
    """For each token, the sum of down(share * clamped_swiglu(gate_up(x))) over its chosen experts.

    `x` is [T, H], `ids` int32 [T, top_k] and `shares` float32 [T, top_k]. Sums are float32, and each stage hands on the
    dtype of `x`, BF16 or float32. With a `limit`, both products' inputs are rounded to FP8 with a scale for each row.
    A token's result is the same bit for bit whatever else is in its batch.
    """
    out = torch.empty(x.shape, dtype=x.dtype)
    weights = (gate_up.codes, gate_up.scales, down.codes, down.scales)
    launch("mxfp4_experts", out, as_rows(x), ids, shares, *weights, clamp, limit or 0)
    return out


def reference_mix_mxfp4_experts(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    gate_up: Mxfp4Stack,
    down: Mxfp4Stack,
    clamp: float,
    limit: float | None = None,
) -> Tensor:
    def product(rows: Tensor, weight: Tensor) -> Tensor:
        rows = rows.float()
        if limit:
            scale = (rows.abs().amax(dim=-1, keepdim=True) + 1e-8) / limit
            rows = reference_to_fp8(rows, scale, limit).float() * scale
        return (rows @ weight[:, : rows.shape[1]].T).to(x.dtype)

    out = torch.zeros(x.shape, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        gate, up = product(x[tokens], gate_up.matrix(expert)).chunk(2, dim=-1)
        inner = (clamped_swiglu(gate, up, clamp) * shares[tokens, choices, None]).to(x.dtype)
        out.index_add_(0, tokens, product(inner, down.matrix(expert))[:, : x.shape[1]].float())
    return out.to(x.dtype)


def clamped_swiglu(gate: Tensor, up: Tensor, clamp: float) -> Tensor:
    """SwiGLU of clamped inputs, in float32. The gate has no lower bound."""
    return silu(gate.float().clamp(max=clamp)) * up.float().clamp(-clamp, clamp)


def _interleave(matrix: Tensor, column_multiple: int, filling: int) -> Tensor:
    if matrix.dtype != torch.uint8 or matrix.ndim != 2:
        raise ValueError(f"MXFP4 is stored as a matrix of bytes, not {matrix.dtype} {list(matrix.shape)}")
    padding = (0, -matrix.shape[1] % column_multiple, 0, -len(matrix) % BLOCK)
    padded = (pad(matrix, padding, value=filling) if any(padding) else matrix).contiguous().numpy()
    # Whole words move first, and then the bytes within the cache. That takes under half the time of one step.
    columns, word = padded.shape[1], min(8, column_multiple)
    words = padded.view(f"u{word}").reshape(-1, BLOCK, columns // word).transpose(0, 2, 1).copy()
    blocks = words.view("u1").reshape(-1, BLOCK, word).transpose(0, 2, 1).copy()
    return torch.from_numpy(blocks).view(-1, columns, BLOCK)
