"""Estimate the KL divergence that rounding causes in each fused group and in the KV cache, from one backward pass.

One gradient serves every group, so the cost does not grow with their number. A router's changed choice has no
gradient, and is not counted.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kiln.core.calibration.attention import AttentionTensors
from kiln.core.calibration.layerwise import LayerwiseModel, PackedBatch
from kiln.core.errors import KilnError
from kiln.core.host.accelerators import DeviceName, open_device
from kiln.core.host.allocator import reuse_freed_memory
from kiln.core.host.isolation import run_for_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Layer
from kiln.core.numerics.grid import through_fp8
from kiln.core.progress import Progress, no_progress
from kiln.core.quantization.backward import GoBack, walk_back
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme
from kiln.core.quantization.sensitivity.ranking import KV_CACHE, Damage, Sensitivity
from kiln.core.quantization.sensitivity.simulation import RoundedModel
from kiln.core.quantization.tuning.texts import Text, count_tokens, in_batches, take_tokens, usable

# A token takes about five times the arithmetic that it does in measuring, hence the small share.
TOKEN_SHARE, LEAST_TOKENS, MOST_TOKENS = 1 / 8, 4096, 16_384


def token_budget(offered: int) -> int:
    return min(max(int(TOKEN_SHARE * offered), LEAST_TOKENS), MOST_TOKENS)


def measure_sensitivity(
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    samples: Sequence[Text],
    device: DeviceName,
    scratch: Path,
    progress: Progress = no_progress,
) -> Sensitivity:
    """Rank the groups, with weights rounded to nearest. Each layer's input waits under `scratch` for the way back."""
    texts = take_tokens(usable(samples), token_budget(count_tokens(samples)))
    return run_for_device(device, _measure, (checkpoint, scheme, scales, texts, device, scratch), progress)


@torch.no_grad()
def _measure(
    checkpoint: Checkpoint,
    scheme: Scheme,
    scales: Scales,
    texts: list[Text],
    device: DeviceName,
    scratch: Path,
    progress: Progress,
) -> Sensitivity:
    reuse_freed_memory()
    model, rounded = LayerwiseModel(checkpoint, open_device(device)), RoundedModel(checkpoint, scheme, scales.tensors)
    tokens, groups, cache_kls = count_tokens(texts), list[Damage](), list[float]()

    @contextmanager
    def visit(index: int) -> Iterator[GoBack]:
        layer = checkpoint.architecture.layers[index]
        yield (probe := _LayerProbe(model, index, rounded, scheme, scales)).go_back
        if not all(map(math.isfinite, probe.costs.values())):
            raise KilnError(
                f"The sensitivity of {layer.name} is NaN or infinite. "
                "A model that does this in its original precision cannot be quantized."
            )
        cache_kls.append(probe.costs.pop(KV_CACHE, 0.0) / tokens)
        groups.extend(Damage(name, index, _weights(layer, name), cost / tokens) for name, cost in probe.costs.items())

    walk_back(model, in_batches(texts, checkpoint.architecture), visit, scratch, progress)
    groups.sort(key=lambda damage: (-damage.kl, damage.module))
    return Sensitivity(groups, sum(cache_kls) if scheme.kv_cache == "fp8" else None, tokens)


class _LayerProbe:
    """Runs one layer again with a graph, noting beside each output the error that rounding would put there."""

    def __init__(
        self, model: LayerwiseModel, index: int, rounded: RoundedModel, scheme: Scheme, scales: Scales
    ) -> None:
        layer = model.checkpoint.architecture.layers[index]
        self.costs: dict[str, float] = defaultdict(float)
        self._index, self._module, self._limit = index, model.load_layer(index), scheme.device.fp8_max
        self._sites: list[tuple[str, Tensor, Tensor]] = []  # name, an output in the graph, its error
        has_cache = layer.attention and scheme.kv_cache == "fp8"
        self._cache_scales = [float(scales.tensors[f"{layer.attention}.{name}_scale"]) for name in "qkv" if has_cache]
        self._latent = layer.latent
        if self._latent and self._cache_scales:
            self._module.get_submodule("self_attn.kv_b_proj").register_forward_pre_hook(
                partial(_note_latent, self._sites, self._cache_scales[1], self._limit)
            )
        for name, part, rounded_forward in rounded.forwards(layer, self._module, model.device):
            part.register_forward_hook(partial(_note_site, self._sites, name, rounded_forward))

    def go_back(self, batch: PackedBatch, hidden: Tensor, gradient: Tensor) -> Tensor:
        """Take the gradient at the layer's output to its input, and add up each site's cost on the way."""
        with torch.enable_grad():
            observe = self._see_attention if self._cache_scales else None
            output = LayerwiseModel.run_layer(self._module, self._index, batch, hidden.requires_grad_(), observe)
        earlier, *at_sites = torch.autograd.grad(output, [hidden, *(site[1] for site in self._sites)], gradient)
        terms = defaultdict(list)
        for (name, _, error), at_site in zip(self._sites, at_sites, strict=True):
            terms[name].append((at_site.float() * error).movedim(-2, 0).flatten(1))
        for name, parts in terms.items():
            self.costs[name] += _square_of_sum(torch.cat(parts, 1), batch.lengths) / 2
        self._sites.clear()
        return earlier

    def _see_attention(self, attention: AttentionTensors) -> None:
        for values, scale in zip((attention.q, attention.k, attention.v), self._cache_scales, strict=True):
            error = through_fp8(values.detach(), scale, self._limit) - values.detach()
            if self._latent and values is not attention.q:  # of these, a latent cache holds only the keys' rotary part
                error[..., : self._latent.plain if values is attention.k else None] = 0
            self._sites.append((KV_CACHE, values, error))


@torch.no_grad()
def _note_latent(
    sites: list[tuple[str, Tensor, Tensor]], scale: float, limit: float, module: nn.Module, arguments: tuple[Tensor]
) -> None:
    sites.append((KV_CACHE, arguments[0], through_fp8(arguments[0], scale, limit) - arguments[0]))


@torch.no_grad()
def _note_site(
    sites: list[tuple[str, Tensor, Tensor]],
    name: str,
    rounded_forward: Callable[..., Tensor],
    module: nn.Module,
    arguments: tuple[Any, ...],
    output: Tensor,
) -> None:
    sites.append((name, output, rounded_forward(*arguments) - output.float()))


def _square_of_sum(terms: Tensor, lengths: Sequence[int]) -> float:
    """[tokens, outputs] -> each text's sum, squared, without the products that only add noise.

    Two errors are related if they share a token (its rounded input) or an output (its rounded row of weights).
    """
    same_token = terms.sum(1).square().sum()
    same_output = sum(text.sum(0).square().sum() for text in terms.split(list(lengths)))
    return float((same_token + same_output - terms.square().sum()).clamp_min(0))


def _weights(layer: Layer, name: str) -> int:
    if layer.experts and name == layer.experts.name:
        return layer.experts.size
    return next(math.prod(linear.shape) for linear in layer.linears if linear.name == name)
