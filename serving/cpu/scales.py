"""The check on every scale that vLLM has loaded."""

from torch import Tensor


def loaded_scale(parameter: Tensor, name: str) -> Tensor:
    """Scales start out negative or NaN, so one that the checkpoint lacks fails here too."""
    scale = parameter.data
    if not ((scale > 0) & scale.isfinite()).all():
        raise ValueError(f"{name} is missing from the checkpoint, or is not a positive number")
    return scale
