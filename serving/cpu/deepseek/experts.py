"""V4's expert layer. Each rank holds a slice of every expert."""

import torch
from torch import Tensor

from kiln.kernels.mxfp4 import clamped_swiglu, mix_mxfp4_experts
from kiln.kernels.routing import Routing, route
from kiln.serving.cpu.deepseek.state import Step
from kiln.serving.cpu.deepseek.weights import Weights


class DenseExpert:
    """An expert of three plain matrices: the shared one, or a routed one that is not stored in MXFP4."""

    def __init__(self, weights: Weights, prefix: str) -> None:
        self._gate, self._up, self._down = (weights.matrix(f"{prefix}.{name}") for name in ("w1", "w3", "w2"))
        self._clamp = weights.config.swiglu_limit

    def __call__(self, x: Tensor, share: Tensor | float = 1.0) -> Tensor:
        return self._down((clamped_swiglu(self._gate(x), self._up(x), self._clamp) * share).to(x.dtype)).float()


class Experts:
    def __init__(self, weights: Weights, layer: int) -> None:
        config, prefix = weights.config, f"layers.{layer}.ffn"
        self._clamp, self._limit = config.swiglu_limit, weights.limit
        self._router, self._shared = weights.matrix(f"{prefix}.gate"), DenseExpert(weights, f"{prefix}.shared_experts")
        by_table = config.roles[layer].routed_by_table
        self._routing = Routing(
            config.num_experts_per_tok,
            config.scoring_func,
            bias=None if by_table else weights.float32(f"{prefix}.gate.bias"),
            factor=config.routed_scaling_factor,
            table=weights.stored(f"{prefix}.gate.tid2eid").int() if by_table else None,
        )
        self._dense: list[DenseExpert] = []
        if f"{prefix}.experts.w2_q16" in weights:
            self._gate_up, self._down = (weights.packed_experts(f"{prefix}.experts.{name}") for name in ("w13", "w2"))
        else:
            self._dense = [
                DenseExpert(weights, f"{prefix}.experts.{number}") for number in range(config.n_routed_experts)
            ]

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """This rank's part of the output."""
        shares, ids = route(self._router(x, torch.float32), self._routing, step.tokens)
        out = self._shared(x)
        if not self._dense:
            out += mix_mxfp4_experts(x, ids, shares, self._gate_up, self._down, self._clamp, self._limit)
        for expert in ids.unique().tolist() if self._dense else ():
            tokens, choices = torch.where(ids == expert)
            out.index_add_(0, tokens, self._dense[expert](x[tokens], shares[tokens, choices, None]))
        return out.to(x.dtype)
