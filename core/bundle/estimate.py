"""What a release will need, from the config alone: memory, disk and cards."""

from dataclasses import dataclass
from itertools import product

from kiln.core.calibration.lanes import MOST_LANES
from kiln.core.calibration.measure import batch_tokens
from kiln.core.checkpoint.deepseek.sizes import lasting_values, weight_sizes
from kiln.core.checkpoint.shard_writer import SHARD_BYTES
from kiln.core.models.architecture import Architecture, Experts, Layer
from kiln.core.models.deepseek_v4 import V4Architecture
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Recipe

LIBRARY_BYTES = 1 << 30  # torch, transformers, Prefect and MLflow
STREAMING_BYTES = 1 << 29  # to write rank files a piece at a time
CARD_SHARE = 0.9 * 0.9  # vLLM takes 90% of a card, and vllm-gaudi keeps a tenth of that for graphs
SERVED_TOKENS = 32_768  # a card count fits if it leaves a KV cache of this many tokens
LAYOUTS_SHOWN = 4


@dataclass(frozen=True)
class Estimate:
    parameters: int
    source_bytes: int
    bundle_bytes: int  # with the per-rank files, if they are asked for
    scratch_bytes: int  # under KILN_HOME, besides the bundle
    memory_bytes: int  # the peak while measuring on a CPU and preparing
    kv_bytes_per_token: int
    fits: bool  # the bundle, on the recipe's cards
    original_fits: bool  # the benchmark serves the original on the same cards
    cards: int | None  # the fewest that hold the bundle
    layouts: list[dict[str, int]]  # tp and pp that hold the bundle, fewest cards first


def estimate_release(recipe: Recipe, architecture: Architecture, scheme: Scheme, fp8_source: bool) -> Estimate:
    """Norms and biases are left out: they are under a thousandth of a model."""
    if isinstance(architecture, V4Architecture):
        return _estimate_published(recipe, architecture, scheme)
    table = architecture.config.vocab_size * architecture.hidden
    by_layer = [_layer_size(layer, architecture) for layer in architecture.layers]
    ends = table * (1 if architecture.tied else 2)
    converted = sum(linear.shape[0] * linear.shape[1] for linear in scheme.linears(architecture))
    converted += sum(_experts_size(experts, architecture) for experts in scheme.experts(architecture))
    width = 4 if str(architecture.config.dtype).endswith("float32") else 2
    unconverted = ends + sum(by_layer) - converted
    in_layers = 1 if fp8_source else width
    bundle = converted + width * unconverted

    serving, kv_values = recipe.serving, architecture.cached_values
    kv_bytes = kv_values * (1 if scheme.kv_cache == "fp8" else 2)

    def holds(weights: int, per_token: int, tp: int, pp: int) -> bool:
        # With more ranks than KV heads, each head's cache is held several times.
        cache = per_token * min(SERVED_TOKENS, architecture.max_positions) * max(1, tp // architecture.kv_heads)
        return weights + cache <= tp * pp * CARD_SHARE * scheme.device.memory_bytes

    served = converted + 2 * unconverted
    sizes = architecture.parallel_sizes(serving.expert_parallel)
    # Pipeline stages come last: tensor parallelism is the faster of the two.
    depths = {
        tp: next((pp for pp in range(1, len(by_layer) + 1) if holds(served, kv_bytes, tp, pp)), 0) for tp in sizes
    }
    layouts = sorted(((tp, pp) for tp, pp in depths.items() if pp), key=lambda both: (both[1] > 1, both[0] * both[1]))

    round_tokens = min(recipe.data.samples, recipe.measure.round_samples) * recipe.data.max_tokens
    journal = 2 * round_tokens * architecture.hidden * 4  # one layer's input and output
    tuned = converted if recipe.quantization.preset != "intel" and not scheme.keeps_source else 0
    working = _working_bytes(architecture, max(by_layer), bool(tuned))
    if not scheme.needs_ranges(architecture):
        journal, working = 0, SHARD_BYTES
    return Estimate(
        parameters=ends + sum(by_layer),
        source_bytes=width * ends + in_layers * sum(by_layer),
        bundle_bytes=bundle * (2 if serving.rank_files else 1),
        scratch_bytes=journal + tuned + (bundle if recipe.until in (None, "plan") else 0),
        memory_bytes=LIBRARY_BYTES + max(working, width * table),
        kv_bytes_per_token=kv_bytes,
        fits=holds(served, kv_bytes, serving.tp, serving.pp),
        original_fits=holds(2 * ends + min(in_layers, 2) * sum(by_layer), 2 * kv_values, serving.tp, serving.pp),
        cards=min((tp * pp for tp, pp in layouts), default=None),
        layouts=[{"tp": tp, "pp": pp} for tp, pp in layouts[:LAYOUTS_SHOWN]],
    )


def describe_layouts(estimate: Estimate) -> str:
    flags = [f"--tp {layout['tp']}" + f" --pp {layout['pp']}" * (layout["pp"] > 1) for layout in estimate.layouts]
    return ", ".join(flags) or "none"


def _estimate_published(recipe: Recipe, architecture: V4Architecture, scheme: Scheme) -> Estimate:
    """V4 and V4.1 keep their size. Every rank holds the whole cache, and the host any Engram tables."""
    config, serving = architecture.config, recipe.serving
    sizes, per_token = weight_sizes(config), lasting_values(config)

    def holds(tp: int, pp: int) -> bool:
        cache = tp * per_token * min(SERVED_TOKENS, architecture.max_positions)
        return sizes.card_bytes + cache <= tp * pp * CARD_SHARE * scheme.device.memory_bytes

    every = product(architecture.parallel_sizes(), range(1, len(config.stage_starts) + 2))
    layouts = sorted((both for both in every if holds(*both)), key=lambda both: (both[0] * both[1], both[1]))
    source = sizes.card_bytes + sizes.host_bytes
    bundle = source + sizes.sidecar_bytes * (scheme.target == "gaudi2")
    return Estimate(
        parameters=sizes.parameters,
        source_bytes=source,
        bundle_bytes=bundle,
        scratch_bytes=bundle if recipe.until in (None, "plan") else 0,
        memory_bytes=LIBRARY_BYTES + STREAMING_BYTES,
        kv_bytes_per_token=per_token,
        fits=holds(serving.tp, serving.pp),
        original_fits=holds(serving.tp, serving.pp),
        cards=min((tp * pp for tp, pp in layouts), default=None),
        layouts=[{"tp": tp, "pp": pp} for tp, pp in layouts[:LAYOUTS_SHOWN]],
    )


def _experts_size(experts: Experts | None, architecture: Architecture) -> int:
    return 3 * experts.count * experts.width * architecture.hidden if experts else 0


def _layer_size(layer: Layer, architecture: Architecture) -> int:
    return sum(linear.shape[0] * linear.shape[1] for linear in layer.linears) + _experts_size(
        layer.experts, architecture
    )


def _working_bytes(architecture: Architecture, layer_size: int, tuned: bool) -> int:
    """One layer in float32, its batches' widest activations, and for tuning that layer's second moments."""
    linears = architecture.layers[-1].linears
    widest = max(max(linear.shape) for linear in linears)
    moments = 3 * sum(linear.shape[1] ** 2 for linear in linears) if tuned else 0
    return 4 * (layer_size + 3 * MOST_LANES * batch_tokens(architecture, "cpu") * widest + moments)
