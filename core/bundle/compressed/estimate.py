"""What a compressed-tensors bundle will need, from the config alone."""

import math

from kiln.core.bundle.estimate import LIBRARY_BYTES, Demand, Estimate, Footprint, size_up
from kiln.core.checkpoint.shard_writer import SHARD_BYTES
from kiln.core.models.architecture import Architecture
from kiln.core.models.layers import Experts, Linear
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Recipe

Modules = tuple[list[Linear], list[Experts]]  # those that are quantized


def module_sizes(modules: Modules) -> dict[str, int]:
    """The weights in each."""
    return {one.name: math.prod(one.shape) for one in modules[0]} | {one.name: one.size for one in modules[1]}


def footprint(architecture: Architecture, scheme: Scheme, modules: Modules) -> Footprint:
    """Norms and biases are left out: they are under a thousandth of a model."""
    saved = sum(size * (2 - scheme.format_of(name).bytes_per_weight) for name, size in module_sizes(modules).items())
    return _with_cache(architecture, round(2 * _parameters(architecture) - saved), 1 if scheme.kv_cache == "fp8" else 2)


def estimate_release(
    recipe: Recipe, architecture: Architecture, scheme: Scheme, modules: Modules, demand: Demand, *, fp8_source: bool
) -> Estimate:
    table, serving = architecture.config.vocab_size * architecture.hidden, recipe.serving
    widest = max(linear.shape[0] * linear.shape[1] for layer in architecture.layers for linear in layer.linears)
    parameters, ends = _parameters(architecture), architecture.outer_size
    width = 4 if str(architecture.config.dtype).endswith("float32") else 2
    in_layers = 1 if fp8_source else width
    is_widened = any(experts.is_biased for experts in architecture.experts)  # the plugin loads MXFP4 as BF16

    ours = footprint(architecture, scheme, modules)
    original = _with_cache(architecture, 2 * ends + (2 if is_widened else min(in_layers, 2)) * (parameters - ends), 2)
    bundle = ours.weights + (width - 2) * (parameters - sum(module_sizes(modules).values()))
    layouts = [(tp, 1) for tp in architecture.parallel_sizes(serving.expert_parallel)]  # vllm-gaudi has no stages
    return Estimate(
        parameters=parameters,
        source_bytes=width * ends + in_layers * (parameters - ends),
        bundle_bytes=bundle * (2 if serving.rank_files else 1),
        scratch_bytes=0,
        # What is read, and what is made of it.
        memory_bytes=LIBRARY_BYTES + 4 * SHARD_BYTES + max(2 * width * table, (6 if scheme.is_fp8 else 16) * widest),
        **size_up(ours, original, scheme.device, demand, (serving.tp, serving.pp), layouts),
    )


def _parameters(architecture: Architecture) -> int:
    return architecture.outer_size + sum(layer.size for layer in architecture.layers)


def _with_cache(architecture: Architecture, weights: int, value_bytes: int) -> Footprint:
    states = 4 * sum(layer.state_values for layer in architecture.layers)
    return Footprint(weights, value_bytes * architecture.cached_values, states, architecture.kv_heads)
