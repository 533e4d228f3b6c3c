"""The observer behind every activation scale."""

from torch import Tensor


def column_maxabs(x: Tensor) -> Tensor:
    """[T, K] -> float32 [K]. A NaN anywhere in a column makes that column NaN."""
    return x.abs().amax(dim=0).float()
