"""Record one decoder layer's ranges while batches pass through it."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.attention import AttentionTensors
from kiln.core.calibration.statistics import Statistics
from kiln.core.models.layers import Experts, Latent, Layer, Linear
from kiln.kernels.maxabs import column_maxabs

# Up to one host's cards, each rank's partial product is measured. Beyond that it is bounded from the channel maxima.
EXACT_PARTIALS_UP_TO = 8
PARTIAL_TOKENS = 512
EXPANDING = "self_attn.kv_b_proj"  # makes keys and values of a latent cache's entries


def maxabs(values: Tensor, dim: int | tuple[int, ...]) -> Tensor:
    return torch.maximum(values.amax(dim), -values.amin(dim)).abs().float()


def expanding_weight(layer: Layer, module: nn.Module) -> Tensor:
    return module.get_parameter(f"{layer.linear(EXPANDING).module}.weight")


def latent_queries(attention: AttentionTensors, latent: Latent, expanding: Tensor) -> Iterator[Tensor]:
    """Yield each head's queries as decoding multiplies them with the cache: [tokens, rank + rotary]."""
    to_keys = expanding.view(len(attention.q), -1, latent.rank)
    for queries, keys in zip(attention.q, to_keys, strict=True):
        yield torch.cat([queries[:, : latent.plain] @ keys[: latent.plain], queries[:, latent.plain :]], dim=1)


class LayerObserver:
    """Watches one batch. Hooks itself into `module`, which is not meant to be used again afterwards."""

    def __init__(self, layer: Layer, module: nn.Module, sizes: list[int], statistics: Statistics) -> None:
        """`sizes` are the tensor parallel sizes that the model allows, in order."""
        self._layer = layer
        self._statistics = statistics
        self._sizes = sizes
        if layer.latent:  # not the module, whose hooks hold this object: the cycle would keep its weights in memory
            self._expanding = expanding_weight(layer, module)
        for linear in layer.linears:
            target: Any = module.get_submodule(linear.module)
            target.register_forward_pre_hook(partial(self._see_input, linear.name))
            if linear.kind == "row":
                target.forward = partial(self._row_product, linear, target.weight, target.bias)
        if experts := layer.experts:
            routed: Any = module.get_submodule(experts.module)
            routed.register_forward_pre_hook(partial(self._see_input, experts.name))
            routed.register_forward_hook(partial(self._see_experts, experts))
            self._inner = torch.zeros(experts.count, experts.width, device=next(module.parameters()).device)
            routed.observe = self._see_expert

    def see_attention(self, attention: AttentionTensors) -> None:
        q = maxabs(attention.q, (1, 2))
        by_head = {
            "q": q,
            "scaled_q": q * attention.scaling,
            "k": maxabs(attention.k, (1, 2)),
            "v": maxabs(attention.v, (1, 2)),
            "denominator": attention.denominator,
        }
        if latent := self._layer.latent:
            by_head |= self._latent_ranges(attention, latent)
        for quantity, values in by_head.items():
            self._statistics.raise_to(f"{self._layer.attention}/{quantity}", values)

    def _latent_ranges(self, attention: AttentionTensors, latent: Latent) -> dict[str, Tensor]:
        """The ranges of what decoding multiplies: the cache's entries, and the queries in the cache's space."""
        q = torch.stack([maxabs(queries, (0, 1)) for queries in latent_queries(attention, latent, self._expanding)])
        normed = self._statistics.maxima[f"{self._layer.linear(EXPANDING).name}/input"].max()
        cached = torch.maximum(normed, maxabs(attention.k[0, :, latent.plain :], (0, 1)))
        return {"latent_q": q, "scaled_q": q * attention.scaling, "latent": cached[None]}

    def _see_input(self, name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        self._statistics.raise_to(f"{name}/input", column_maxabs(arguments[0].flatten(0, -2)))

    def _row_product(self, linear: Linear, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
        """The usual product, summed from the slices that tensor-parallel ranks would hold."""
        flat = inputs.flatten(0, -2)
        # On a CPU, a few tokens at a time keep every rank's product in the cache.
        chunks = flat.split(PARTIAL_TOKENS) if flat.is_cpu else [flat]
        output = torch.cat([self._sum_of_partials(linear.name, weight, chunk) for chunk in chunks])
        output = output.view(*inputs.shape[:-1], -1)
        return output if bias is None else output + bias

    def _sum_of_partials(self, name: str, weight: Tensor, inputs: Tensor) -> Tensor:
        partials: dict[int, list[Tensor]] = {}  # size -> each rank's [tokens, out]
        for size in (size for size in reversed(self._sizes) if size <= EXACT_PARTIALS_UP_TO):
            if finer := min((known for known in partials if known % size == 0), default=None):
                step = finer // size
                partials[size] = [reduce(torch.add, partials[finer][at : at + step]) for at in range(0, finer, step)]
            else:
                partials[size] = [x @ w.T for x, w in zip(inputs.chunk(size, 1), weight.chunk(size, 1), strict=True)]
            by_rank = torch.stack([column_maxabs(product) for product in partials[size]]).amax(1)
            self._statistics.raise_to(f"{name}/partial.{size}", by_rank)
        return partials[1][0]

    def _see_expert(self, expert: int, inner: Tensor) -> None:
        self._inner[expert] = torch.maximum(self._inner[expert], column_maxabs(inner))

    def _see_experts(self, experts: Experts, module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        self._statistics.raise_to(f"{experts.name}/inner", self._inner.clone())
        self._statistics.raise_to(f"{experts.name}/output", column_maxabs(output).amax(0, keepdim=True))
        self._statistics.add(f"{experts.name}/tokens", arguments[1].flatten().cpu().bincount(minlength=experts.count))


def note_history(layer: Layer, statistics: Statistics) -> None:
    """Record, after a batch, the range that now stands behind each of the layer's activation scales."""
    maxima = statistics.maxima
    keys = [f"{linear.name}/input" for linear in layer.linears]
    quantities = ("q", "k", "v", "latent_q", "latent") if layer.latent else ("q", "k", "v")
    keys += [f"{layer.attention}/{quantity}" for quantity in quantities if layer.attention]
    if not keys:
        return
    ranges = torch.stack([maxima[key].max() for key in keys])
    if layer.experts:
        ranges = torch.cat([ranges, maxima[f"{layer.experts.name}/inner"].amax(1)])
    earlier = [statistics.history[layer.name]] if layer.name in statistics.history else []
    statistics.history[layer.name] = torch.cat([*earlier, ranges.cpu()[None]])


def bound_wide_partials(layer: Layer, module: nn.Module, sizes: list[int], statistics: Statistics) -> None:
    """Bound each rank's partial product from the channel maxima, for sizes too large to measure."""
    for linear in (linear for linear in layer.linears if linear.kind == "row"):
        weight = module.get_parameter(f"{linear.module}.weight")
        inputs = statistics.maxima[f"{linear.name}/input"].to(weight.dtype)
        for size in (size for size in sizes if size > EXACT_PARTIALS_UP_TO):
            shares = zip(weight.chunk(size, 1), inputs.chunk(size), strict=True)
            bounds = torch.stack([(columns.abs() @ ranges).max() for columns, ranges in shares])
            statistics.raise_to(f"{linear.name}/partial.{size}", bounds)
