"""What a compressed-tensors bundle will need, from the config alone."""

from kiln.core.bundle.estimate import CARD_SHARE, LAYOUTS_SHOWN, LIBRARY_BYTES, SERVED_TOKENS, Estimate
from kiln.core.checkpoint.shard_writer import SHARD_BYTES
from kiln.core.models.architecture import Architecture
from kiln.core.models.layers import Experts, Linear
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Recipe


def estimate_release(
    recipe: Recipe,
    architecture: Architecture,
    scheme: Scheme,
    fp8_modules: tuple[list[Linear], list[Experts]],
    *,
    fp8_source: bool,
) -> Estimate:
    """Norms and biases are left out: they are under a thousandth of a model."""
    table = architecture.config.vocab_size * architecture.hidden
    by_layer = [layer.size for layer in architecture.layers]
    widest = max(linear.shape[0] * linear.shape[1] for layer in architecture.layers for linear in layer.linears)
    ends = architecture.outer_size
    converted = sum(linear.shape[0] * linear.shape[1] for linear in fp8_modules[0])
    converted += sum(experts.size for experts in fp8_modules[1])
    width = 4 if str(architecture.config.dtype).endswith("float32") else 2
    unconverted = ends + sum(by_layer) - converted
    in_layers = 1 if fp8_source else width
    is_widened = any(experts.is_biased for experts in architecture.experts)  # the plugin loads MXFP4 as BF16
    bundle = converted + width * unconverted

    serving, kv_values = recipe.serving, architecture.cached_values
    kv_bytes = kv_values * (1 if scheme.kv_cache == "fp8" else 2)

    def holds(weights: int, per_token: int, tp: int, pp: int) -> bool:
        # With more ranks than KV heads, each head's cache is held several times.
        cache = per_token * min(SERVED_TOKENS, architecture.max_positions) * max(1, tp // architecture.kv_heads)
        return weights + cache <= tp * pp * CARD_SHARE * scheme.device.memory_bytes

    served = converted + 2 * unconverted
    sizes = architecture.parallel_sizes(serving.expert_parallel)
    layouts = [(tp, 1) for tp in sizes if holds(served, kv_bytes, tp, 1)]  # vllm-gaudi has no pipeline stages

    return Estimate(
        parameters=ends + sum(by_layer),
        source_bytes=width * ends + in_layers * sum(by_layer),
        bundle_bytes=bundle * (2 if serving.rank_files else 1),
        scratch_bytes=0,
        memory_bytes=LIBRARY_BYTES
        + 4 * SHARD_BYTES
        + max(2 * width * table, 6 * widest),  # what is read, and made of it
        kv_bytes_per_token=kv_bytes,
        fits=holds(served, kv_bytes, serving.tp, serving.pp),
        original_fits=holds(
            2 * ends + (2 if is_widened else min(in_layers, 2)) * sum(by_layer), 2 * kv_values, serving.tp, serving.pp
        ),
        cards=min((tp * pp for tp, pp in layouts), default=None),
        layouts=[{"tp": tp, "pp": pp} for tp, pp in layouts[:LAYOUTS_SHOWN]],
    )
