"""The one way into native code. Tensors cross as raw buffers, so the build does not depend on torch's."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kiln.kernels import registry

Step = Callable[[], object]

# While a recording is being made, the list that collects its steps.
recorded_steps: ContextVar[list[Step] | None] = ContextVar("recorded_steps", default=None)

_CARRIERS = {torch.bfloat16: torch.uint16, torch.float8_e4m3fn: torch.uint8}
_DIRECT = (torch.float32, torch.int32, torch.int64, torch.uint8)  # vLLM holds an FP8 cache as uint8


def raw(tensor: Tensor) -> np.ndarray:
    """The same memory as an array. NumPy has no BF16 or FP8, so those travel as unsigned integers."""
    if not tensor.is_cpu:
        raise ValueError(f"the native kernels take CPU tensors, not {tensor.device}")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if carrier := _CARRIERS.get(tensor.dtype):
        return tensor.view(carrier).numpy()
    if tensor.dtype not in _DIRECT:
        raise ValueError(f"the native kernels do not take {tensor.dtype}")
    return tensor.numpy()


def launch(operator: str, *arguments: Any) -> None:
    """Run a native operator. It raises ValueError for any shape, stride or index that does not fit."""
    step = getattr(registry.native(), operator)(*[raw(a) if isinstance(a, Tensor) else a for a in arguments])
    step()
    if (steps := recorded_steps.get()) is not None:
        steps.append(step)


def as_rows(x: Tensor) -> Tensor:
    """[..., K] as a matrix with contiguous rows; a copy only where no view will do."""
    if x.ndim != 2:
        x = x.reshape(x.shape[:-1].numel(), x.shape[-1] if x.ndim else 1)
    return x if x.stride(1) == 1 else x.contiguous()
