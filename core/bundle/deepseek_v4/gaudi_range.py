"""Two ways to bring block FP8, which reaches 448, into Gaudi 2's range, which ends at 240."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kiln.core.checkpoint.deepseek.catalog import Catalog
from kiln.core.checkpoint.deepseek.names import Shape
from kiln.core.checkpoint.deepseek.shares import NAN_EXPONENT, checked
from kiln.kernels.fp8 import FP8, LIMITS, to_fp8

LIMIT = LIMITS["gaudi2"]
LARGEST_CODE = 0x77  # 240
SMALLEST_NORMAL_CODE = 0x08  # 2^-6
_POWERS = torch.tensor([2.0**exponent for exponent in range(-126, 128)])  # those that are normal in float32


def blocks_beyond_range(codes: Tensor, block: Shape) -> Tensor:
    """Whether each block of an FP8 matrix holds a value above 240."""
    rows, columns = codes.shape
    sizes = pad(codes.view(torch.uint8) & 0x7F, (0, -columns % block[1], 0, -rows % block[0]))
    return sizes.unflatten(0, (-1, block[0])).amax(1).unflatten(1, (-1, block[1])).amax(2) > LARGEST_CODE


def halve_codes(codes: Tensor, beyond: Tensor, block: Shape) -> Tensor:
    """Halve the blocks that are `beyond`: exactly, but for odd codes below 2^-5, which go to the nearest even one."""
    bits = codes.view(torch.uint8)
    sizes = bits & 0x7F
    # Below 16 a code is proportional to its value. From there on, halving takes one off the exponent.
    steps = (sizes - ((sizes + ((sizes >> 1) & 1)) >> 1)).clamp_(max=8)
    halved = beyond.view(torch.uint8).repeat_interleave(block[1], 1).repeat_interleave(block[0], 0)
    return (bits - steps.mul_(halved[: len(bits), : bits.shape[1]])).view(FP8)


def double_scales(grid: Tensor, beyond: Tensor) -> Tensor:
    if grid.dtype == torch.uint8:
        return grid + (beyond & (grid < NAN_EXPONENT))
    return torch.where(beyond, 2 * grid, grid)


class HalvedSource:
    """A checkpoint in which each block with a value above 240 is halved, and has its scale doubled."""

    def __init__(self, catalog: Catalog) -> None:
        self.info, self._catalog, self._block = catalog.info, catalog, catalog.config.weight_block_size

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        catalog, block, side = self._catalog, self._block, self._block[0]
        if catalog.is_block_fp8(name):
            stop, first = self.info[name].shape[0] if stop is None else stop, start - start % side
            codes = checked(catalog.rows(name, first, stop + -stop % side), name)  # halving would hide a NaN
            return halve_codes(codes, blocks_beyond_range(codes, block), block)[start - first : stop - first]
        if name.endswith(".scale") and catalog.is_block_fp8(weight := name.removesuffix("scale") + "weight"):
            return double_scales(catalog.rows(name), blocks_beyond_range(catalog.rows(weight), block))[start:stop]
        return catalog.rows(name, start, stop)


def to_row_scales(values: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 [N, K] -> FP8 [N, K] and [N, 1], the least power of two that fits each row. The fork's sidecar rule.

    Its matrix engine takes no subnormals, so those become zero.
    """
    peaks = torch.maximum(values.amax(1, keepdim=True), -values.amin(1, keepdim=True))
    scales = torch.where(peaks > 0, _POWERS[torch.searchsorted(_POWERS.double() * LIMIT, peaks.double())], 1.0)
    bits = to_fp8(values, scales, LIMIT).view(torch.uint8)
    return bits.mul_((bits & 0x7F) >= SMALLEST_NORMAL_CODE).view(FP8), scales
