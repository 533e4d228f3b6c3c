"""Scales that need the whole tensor: one per row, or found by search. Values count as BF16, as on a card."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kiln.core.errors import KilnError
from kiln.core.numerics.bfloat16 import round_to_bf16
from kiln.core.numerics.devices import DeviceProfile
from kiln.core.numerics.scale_rules import SCALE_FLOOR, WEIGHT_BACKOFF, range_factor

_ROW_SEARCH_FACTORS = tuple(2.0**exponent for exponent in range(-3, 5))
_BF16_FINITE_MAGNITUDES = 0x7F80  # the bit pattern of infinity
_CHUNK_ELEMENTS = 1 << 20  # bounds the searches' temporaries


def tensor_maxabs(values: Tensor) -> float:
    lowest, highest = torch.aminmax(values)
    return float(_finite(torch.maximum(-lowest, highest).bfloat16()).abs())


def row_scales(values: Tensor, device: DeviceProfile) -> Tensor:
    """[..., K] -> float32 [..., 1]: for each row, the power of two that `scale_for` gives."""
    maxabs = torch.maximum(-values.amin(-1, keepdim=True), values.amax(-1, keepdim=True))
    raw = (_finite(maxabs.bfloat16()) * range_factor(WEIGHT_BACKOFF, device)).clamp_min(SCALE_FLOOR)
    return raw.log2().ceil().float().exp2()


def search_tensor_scale(weight: Tensor, candidates: Sequence[float], device: DeviceProfile) -> float:
    """The candidate with the least rounding error, whose norm is compared in BF16. The last one wins a tie.

    The error of an element depends only on its magnitude, and BF16 has 32,640 of those.
    So the weight is read once, into a histogram, however many candidates there are.
    """
    tensor_maxabs(weight)  # refuses NaN and infinity, which have no bin
    counts = torch.zeros(_BF16_FINITE_MAGNITUDES, dtype=torch.int64)
    for rows in weight.split(_rows_per_chunk(weight)):
        patterns = rows.bfloat16().view(torch.int16).flatten().cpu() & 0x7FFF
        counts += torch.bincount(patterns, minlength=len(counts))
    present = counts.nonzero().flatten()
    magnitudes = present.to(torch.int16).view(torch.bfloat16)

    def error_norm(scale: float) -> float:
        squares = _rounding_error(magnitudes, scale, device).double().square()
        return round_to_bf16(float((squares * counts[present]).sum().sqrt()))

    return min(reversed(candidates), key=error_norm)


def search_row_scales(weight: Tensor, device: DeviceProfile) -> Tensor:
    """[N, K] -> float32 [N, 1]: the best of eight powers of two round each row's own. The first one wins a tie."""
    factors = torch.tensor(_ROW_SEARCH_FACTORS, device=weight.device)
    best = []
    for chunk in weight.split(_rows_per_chunk(weight)):
        rows = chunk.bfloat16()
        candidates = (row_scales(rows, device) * factors).clamp_min(SCALE_FLOOR)  # [rows, 8]
        errors = [_rounding_error(rows, scale.bfloat16(), device).square().sum(-1) for scale in candidates.split(1, 1)]
        best.append(candidates.gather(1, torch.stack(errors, 1).argmin(1, keepdim=True)))
    return torch.cat(best)


def _rounding_error(values: Tensor, scale: Tensor | float, device: DeviceProfile) -> Tensor:
    # torch's cast knows nothing of Gaudi 2's limit, hence the clamp.
    codes = (values / scale).clamp_(-device.fp8_max, device.fp8_max).to(torch.float8_e4m3fn)
    return values - codes.bfloat16() * scale


def _rows_per_chunk(weight: Tensor) -> int:
    return max(1, _CHUNK_ELEMENTS // weight.shape[-1])


def _finite(maxabs: Tensor) -> Tensor:
    if not maxabs.isfinite().all():
        raise KilnError("Cannot derive a scale from a tensor that holds NaN or infinity. Check the checkpoint.")
    return maxabs
