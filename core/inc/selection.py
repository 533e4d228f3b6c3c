"""Resolve a recipe's `quantization`, whose lists are in vLLM's names, into a scheme in the checkpoint's."""

import re
from collections.abc import Iterable
from dataclasses import asdict, replace

from kiln.core.choices import KvCache, Target
from kiln.core.errors import InputError
from kiln.core.inc.family_defaults import family_defaults
from kiln.core.inc.module_filter import ModuleFilter
from kiln.core.inc.module_names import ATTENTION_CLASSES, model_modules, vllm_names
from kiln.core.inc.nodes import CACHES, Nodes, leaf_name
from kiln.core.models.architecture import Architecture
from kiln.core.numerics.scale_methods import SCALE_METHODS
from kiln.core.presets import PRESETS
from kiln.core.quantization.scheme import Scheme
from kiln.core.recipe import Quantization


def resolve_scheme(config: Quantization, target: Target, architecture: Architecture) -> Scheme:
    method = config.chosen_method
    if PRESETS[config.preset].dynamic and not SCALE_METHODS[method].dynamic:
        raise InputError(
            f"The preset {config.preset} needs per-token scales, and {method} has static ones. Drop one of the two."
        )
    defaults = family_defaults(architecture)
    block_names = defaults.block_names if config.block_names is None else config.block_names
    lists = ModuleFilter(config.allow_names, config.allow_types, block_names, config.block_types)
    known = model_modules(architecture)
    lists.check(known)

    caches = [lists.selects(name, kind) for name, kind in known.items() if leaf_name(name) in CACHES]
    if not architecture.family.fp8_cache:
        if config.kv_cache == "fp8":
            raise InputError(
                f"vLLM is not known to load the scales of an FP8 KV cache for {architecture.model_type}, and would "
                "take 1 for them. Set kv_cache to auto."
            )
        config = config.model_copy(update={"kv_cache": "bf16"})
    if any(caches) and not all(caches) and config.kv_cache != "bf16":
        raise InputError(
            "The allow and block lists keep only some layers' KV caches in BF16, but vLLM has one cache type for "
            "all layers. Set kv_cache to bf16, or let the lists select every k_cache and v_cache."
        )
    if config.kv_cache == "fp8" and not all(caches):
        raise InputError(
            f"kv_cache is fp8, but the lists block the caches (block_names is {list(block_names)}). "
            "Set kv_cache to auto, or change quantization.block_names."
        )
    # INC has no static cache scales beside dynamic activations, so auto leaves the cache alone there.
    is_static = PRESETS[config.preset].weight_format == "fp8" and not SCALE_METHODS[method].dynamic
    automatic: KvCache = "fp8" if all(caches) and is_static else "bf16"
    kv_cache = automatic if config.kv_cache == "auto" else config.kv_cache
    if kv_cache == "bf16" and any(caches):
        # So that both routes agree: with a BF16 cache, attention stays in BF16.
        lists = replace(lists, block_types=tuple(dict.fromkeys([*lists.block_types, *ATTENTION_CLASSES.values()])))
    if not (selected := {node for node, kind in known.items() if lists.selects(node, kind)}):
        raise InputError("The allow and block lists leave no module to quantize. Widen them.")
    nodes = vllm_names(architecture)
    modules = frozenset(name for name in _roundable(architecture) if nodes[name] in selected)
    for_inc = asdict(lists), (*config.inc_options, *defaults.inc_options)
    scheme = Scheme(
        target, method, kv_cache, modules, *for_inc, PRESETS[config.preset].weight_format, config.group_size
    )
    if not scheme.needs_method and method != PRESETS[config.preset].scale_method:
        raise InputError(f"The preset {config.preset} has no FP8 scales for {method} to choose. Unset scale_method.")
    return scheme


def half_matched(patterns: Iterable[str], architecture: Architecture) -> list[tuple[str, str]]:
    """Each pattern that names one module and begins another, as mlp.gate does mlp.gate_up_proj, with that other."""
    names, found = list(model_modules(architecture)), []
    for pattern in patterns:
        rests = {name: name[match.end() :] for name in names if (match := re.search(pattern, name))}
        if "" in rests.values():
            found += [(pattern, name) for name, rest in rests.items() if rest and not rest.startswith(".")][:1]
    return found


def selected_nodes(scheme: Scheme, architecture: Architecture, expert_ranks: int = 1) -> list[str]:
    """The modules that INC quantizes on the QUANT_CONFIG route."""
    lists = ModuleFilter(**scheme.inc_lists)
    return [node for node, kind in model_modules(architecture, expert_ranks).items() if lists.selects(node, kind)]


def only_selected(nodes: Nodes, scheme: Scheme, architecture: Architecture) -> Nodes:
    selected = set(selected_nodes(scheme, architecture))
    return {name: node for name, node in nodes.items() if name in selected}


def block_names_with(modules: Iterable[str], scheme: Scheme, architecture: Architecture) -> tuple[str, ...]:
    """The scheme's `block_names`, and a pattern for each of `modules` that covers its node and those below it."""
    nodes = vllm_names(architecture)
    return *scheme.inc_lists["block_names"], *(rf"^{re.escape(nodes[name])}(\.|$)" for name in modules)


def _roundable(architecture: Architecture) -> list[str]:
    """The modules that a bundle can hold quantized. vLLM builds routers unquantized, whatever a checkpoint says.

    It dequantizes an absorbed weight by passing ones through it, which a static input scale would round or clip.
    vllm-gaudi's quantized experts have no biases.
    """
    linears = (linear for layer in architecture.layers for linear in layer.linears)
    names = [linear.name for linear in linears if linear.kind != "router" and not linear.is_absorbed]
    return names + [experts.name for experts in architecture.experts if not experts.is_biased]
