"""Signed 4-bit weights with a scale for each group of a row, as compressed-tensors' `pack-quantized` stores them.

An int32 holds eight neighbours of one row, the first in its lowest bits, each with 8 added.
"""

import torch
from torch import Tensor

LOWEST, HIGHEST = -8, 7
PER_WORD = 8


def to_words(levels: Tensor) -> Tensor:
    """Whole numbers from -8 to 7, [..., K] -> int32 [..., K / 8]."""
    codes = (levels - LOWEST).to(torch.uint8)
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().view(torch.int32)


def from_words(words: Tensor) -> Tensor:
    """int32 [..., K / 8] -> int8 [..., K]."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).view(torch.int8).add_(LOWEST)


def scaled(levels: Tensor, scale: Tensor) -> Tensor:
    """levels [..., N, K] and scale [..., 1 or N, groups] -> float32 [..., N, K]."""
    return (levels.unflatten(-1, (scale.shape[-1], -1)) * scale.float()[..., None]).flatten(-2)


def kernel_order(words: Tensor) -> Tensor:
    """For the native kernel: two's complement, with the even weights in a word's low half and the odd in its high."""
    for mask, shift in ((0x00F000F0, 4), (0x0000FF00, 8)):
        differing = (words ^ words >> shift) & mask
        words = words ^ differing ^ differing << shift
    return words ^ -0x77777778
