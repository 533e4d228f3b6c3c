"""Intel's step 3: the attention products read the KV cache, so they must use the cache's scale."""

from collections.abc import Collection
from dataclasses import replace

from kiln.core.inc.nodes import Nodes, ScaleNodes
from kiln.core.numerics.scale_rules import scale_product

# Latent attention (MLA) keeps keys and values in one cache.
_CACHES_READ = {"matmul_qk": ("k_cache", "latent_cache_k"), "matmul_av": ("v_cache", "latent_cache_k")}


def cache_readers(names: Collection[str]) -> dict[str, str]:
    """Each attention product, and the cache beside it. A blocked product or cache has no node, and so no entry."""
    readers = {}
    for name in names:
        attention, dot, leaf = name.rpartition(".")
        caches = (attention + dot + cache for cache in _CACHES_READ.get(leaf, ()))
        if cache := next((cache for cache in caches if cache in names), None):
            readers[name] = cache
    return readers


def postprocess(nodes: Nodes) -> Nodes:
    """Give each attention product its cache's range. Its own may be larger, from stale slots of the blocks."""
    return nodes | {
        product: replace(nodes[product], inputs=(nodes[product].inputs[0], nodes[cache].inputs[0]))
        for product, cache in cache_readers(nodes).items()
    }


def postprocess_scales(nodes: ScaleNodes) -> ScaleNodes:
    updated = dict(nodes)
    for product, cache in cache_readers(nodes).items():
        inputs = (nodes[product].inputs[0], nodes[cache].inputs[0])
        updated[product] = replace(nodes[product], inputs=inputs, outputs=(scale_product(*inputs),))
    return updated
