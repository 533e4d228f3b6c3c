"""V4's rotary embedding: neighbouring values turn together, in the last part of each head."""

import math

import torch
from torch import Tensor

from kiln.core.checkpoint.deepseek.config import Rope, V4Config


class Rotary:
    def __init__(self, config: V4Config, rope: Rope) -> None:
        self._width = width = config.qk_rope_head_dim
        self._frequencies = 1 / rope.rope_theta ** (torch.arange(0, width, 2, dtype=torch.float32) / width)
        if rope.rope_type == "yarn":
            trained = rope.original_max_position_embeddings or config.max_position_embeddings

            def pair_with(turns: float) -> float:
                """The pair that turns this often within the trained length."""
                return width * math.log(trained / (2 * math.pi * turns)) / (2 * math.log(rope.rope_theta))

            first, last = (
                max(math.floor(pair_with(rope.beta_fast)), 0),
                min(math.ceil(pair_with(rope.beta_slow)), width - 1),
            )
            slowed = ((torch.arange(width // 2, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)
            self._frequencies = torch.lerp(self._frequencies, self._frequencies / rope.factor, slowed)

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        """Rotate `x`, [T, D] or [T, heads, D]. Negative positions turn it back."""
        angles = positions.float().view(-1, *[1] * (x.ndim - 1)) * self._frequencies
        cosine, sine = angles.cos(), angles.sin()
        even, odd = x[..., -self._width :].float().unflatten(-1, (-1, 2)).unbind(-1)
        turned = torch.stack([even * cosine - odd * sine, odd * cosine + even * sine], dim=-1).flatten(-2)
        return torch.cat([x[..., : -self._width], turned.to(x.dtype)], dim=-1)
