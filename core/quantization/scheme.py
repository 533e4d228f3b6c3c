"""Which modules become FP8, and how: the recipe's `quantization`, resolved against a model."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from kiln.core.choices import IncOption, KvCache, ScaleMethodName, Target
from kiln.core.errors import InputError
from kiln.core.inc.module_filter import ModuleFilter
from kiln.core.inc.nodes import CACHES, leaf_name
from kiln.core.inc.rank_nodes import ATTENTION_CLASSES, EXPERTS_CLASS, model_modules
from kiln.core.models.architecture import Architecture, Experts, Linear
from kiln.core.numerics.devices import DEVICES, DeviceProfile
from kiln.core.numerics.scale_methods import SCALE_METHODS, ScaleMethod
from kiln.core.presets import PRESETS
from kiln.core.recipe import Quantization


@dataclass(frozen=True)
class Scheme:
    target: Target
    scale_method: ScaleMethodName
    kv_cache: KvCache
    modules: ModuleFilter
    inc_options: tuple[IncOption, ...] = ()
    rounds_weights: bool = True  # False if they come in FP8, and only the cache gets new scales

    @property
    def device(self) -> DeviceProfile:
        return DEVICES[self.target]

    @property
    def method(self) -> ScaleMethod:
        return SCALE_METHODS[self.scale_method]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def linears(self, architecture: Architecture) -> list[Linear]:
        """Those that are rounded to FP8. vLLM builds routers unquantized, whatever a checkpoint says.

        It dequantizes an absorbed weight by passing ones through it, which a static input scale would round or clip.
        """
        every = (linear for layer in architecture.layers for linear in layer.linears if self.rounds_weights)
        return [
            linear
            for linear in every
            if linear.kind != "router"
            and not linear.is_absorbed
            and self.modules.selects(linear.node, linear.vllm_class)
        ]

    def experts(self, architecture: Architecture) -> list[Experts]:
        every = architecture.experts if self.rounds_weights else ()
        return [experts for experts in every if self.modules.selects(experts.node, EXPERTS_CLASS)]

    def unstacks_experts(self, architecture: Architecture) -> bool:
        """Whether experts that the source stacks in one tensor are stored one by one, each with its scales."""
        return any(experts.names.stacked for experts in self.experts(architecture))

    def selected_modules(self, architecture: Architecture, expert_ranks: int = 1) -> list[str]:
        """Those that INC quantizes on the QUANT_CONFIG route."""
        modules = model_modules(architecture, expert_ranks)
        return [name for name, class_name in modules.items() if self.modules.selects(name, class_name)]


def settle_scheme(wish: Quantization, target: Target, architecture: Architecture) -> Scheme:
    method = wish.chosen_method
    if PRESETS[wish.preset].dynamic and not SCALE_METHODS[method].dynamic:
        raise InputError(
            f"The preset {wish.preset} needs per-token scales, and {method} has static ones. Drop one of the two."
        )
    block_names = architecture.family.block_names if wish.block_names is None else wish.block_names
    modules = ModuleFilter(wish.allow_names, wish.allow_types, block_names, wish.block_types)
    known = model_modules(architecture)
    modules.check(known)

    caches = [modules.selects(name, kind) for name, kind in known.items() if leaf_name(name) in CACHES]
    if any(caches) and not all(caches) and wish.kv_cache != "bf16":
        raise InputError(
            "The allow and block lists keep only some layers' KV caches in BF16, but vLLM has one cache type for "
            "all layers. Set kv_cache to bf16, or let the lists select every k_cache and v_cache."
        )
    if wish.kv_cache == "fp8" and not all(caches):
        raise InputError(
            f"kv_cache is fp8, but the lists block the caches (block_names is {list(block_names)}). "
            "Set kv_cache to auto, or change quantization.block_names."
        )
    # INC has no static cache scales beside dynamic activations, so auto leaves the cache alone there.
    automatic: KvCache = "fp8" if all(caches) and not SCALE_METHODS[method].dynamic else "bf16"
    kv_cache = automatic if wish.kv_cache == "auto" else wish.kv_cache
    if kv_cache == "bf16" and any(caches):
        # So that both routes agree: with a BF16 cache, attention stays in BF16.
        modules = replace(
            modules, block_types=tuple(dict.fromkeys([*modules.block_types, *ATTENTION_CLASSES.values()]))
        )
    options = (*wish.inc_options, *architecture.family.inc_options)
    scheme = Scheme(target, method, kv_cache, modules, options)
    if not scheme.selected_modules(architecture):
        raise InputError("The allow and block lists leave no module to quantize. Widen them.")
    return scheme
