"""The operators between a layer's products. Each takes BF16, computes in float32 and rounds its result once."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from kiln.kernels.launch import as_rows, launch

Activation = Literal["silu", "gelu_tanh", "gelu"]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # in the native order
    "silu": silu,
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "gelu": gelu,
}


def activation_code(activation: str) -> int:
    if activation not in ACTIVATIONS:
        raise ValueError(f"the activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
    return list(ACTIVATIONS).index(activation)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    """x / rms(x) * (weight + offset), over the last axis. Gemma's offset is 1."""
    out = torch.empty(x.shape, dtype=x.dtype)
    launch("rms_norm", as_rows(out), None, as_rows(x), None, weight, epsilon, offset)
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The norm of the BF16 sum x + residual, and that sum."""
    out, total = torch.empty(x.shape, dtype=x.dtype), torch.empty(x.shape, dtype=x.dtype)
    launch("rms_norm", as_rows(out), as_rows(total), as_rows(x), as_rows(residual), weight, epsilon, offset)
    return out, total


def reference_rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float = 0.0) -> Tensor:
    rows = x.float()
    return (rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (weight.float() + offset)).to(x.dtype)


def rotate_(x: Tensor, positions: Tensor, table: Tensor) -> None:
    """Rotary embedding, in place, of x [T, heads, D] at int64 positions [T].

    A row of `table` [positions, R] holds R/2 cosines, then R/2 sines. Value i turns with value i + R/2, and those
    from R on stay as they are.
    """
    launch("rotate", x, positions, table)


def reference_rotate(x: Tensor, positions: Tensor, table: Tensor) -> Tensor:
    cosine, sine = table[positions, None].float().chunk(2, dim=-1)
    first, second = x[..., : table.shape[1]].float().chunk(2, dim=-1)
    turned = (first * cosine - second * sine, second * cosine + first * sine)
    return torch.cat([*turned, x[..., table.shape[1] :]], dim=-1).to(x.dtype)


def gated_activation(x: Tensor, activation: Activation) -> Tensor:
    """[..., 2 * I], gates first -> activation(gate) * up, [..., I]."""
    out = torch.empty(*x.shape[:-1], x.shape[-1] // 2, dtype=x.dtype)
    launch("gated_activation", as_rows(out), as_rows(x), activation_code(activation))
    return out


def reference_gated_activation(x: Tensor, activation: Activation) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (ACTIVATIONS[activation](gate) * up).to(x.dtype)
