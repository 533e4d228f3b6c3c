"""How the Gaudi that this server rehearses rounds, and the check on every scale that vLLM has loaded."""

import os

from torch import Tensor

from kiln.kernels.fp8 import LIMITS
from kiln.serving.cpu.settings import TARGET_VARIABLE


def rounds_sums() -> bool:
    from vllm.config import get_current_vllm_config  # which imports the platform, and so this module

    from kiln.kernels import attention

    model_type = get_current_vllm_config().model_config.hf_config.model_type
    return attention.rounds_sums(os.environ.get(TARGET_VARIABLE, ""), model_type)


def fp8_limit() -> float:
    target = os.environ.get(TARGET_VARIABLE, "")
    if target not in LIMITS:
        raise ValueError(f"{TARGET_VARIABLE} must be {' or '.join(LIMITS)}, not {target!r}")
    return LIMITS[target]


def loaded_scale(parameter: Tensor, name: str) -> Tensor:
    """A parameter's values, if all are positive. Scales start out negative or NaN, so a missing one fails too."""
    scale = parameter.data
    if not ((scale > 0) & scale.isfinite()).all():
        raise ValueError(f"{name} is missing from the checkpoint, or is not a positive number")
    return scale
