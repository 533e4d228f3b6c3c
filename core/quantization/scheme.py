"""Which modules become FP8, and how: the recipe's wishes, settled against a model."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from kiln.core.choices import IncOption, KvCache, ScaleMethodName, Target
from kiln.core.errors import InputError
from kiln.core.inc.module_filter import ModuleFilter
from kiln.core.inc.nodes import CACHES, leaf_name
from kiln.core.inc.rank_nodes import ATTENTION_CLASSES, EXPERTS_CLASS, model_modules
from kiln.core.models.architecture import Architecture, Experts, Linear
from kiln.core.models.deepseek_v4 import V4Architecture
from kiln.core.numerics.devices import DEVICES, DeviceProfile
from kiln.core.numerics.scale_methods import SCALE_METHODS, ScaleMethod
from kiln.core.recipe import Quantization

KEPT_BLOCK = (128, 128)  # the only one that vLLM's FP8 layers take


@dataclass(frozen=True)
class Scheme:
    target: Target
    scale_method: ScaleMethodName
    kv_cache: KvCache
    modules: ModuleFilter
    inc_options: tuple[IncOption, ...] = ()
    keeps_source: bool = False  # the bundle holds the source's own FP8 blocks, and nothing is rounded anew

    @property
    def device(self) -> DeviceProfile:
        return DEVICES[self.target]

    @property
    def method(self) -> ScaleMethod:
        return SCALE_METHODS[self.scale_method]

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "keeps_source" or value}

    def needs_ranges(self, architecture: Architecture) -> bool:
        """Kept weights have no static scale beside them, unless it is a latent cache's."""
        return not self.keeps_source or (self.kv_cache == "fp8" and architecture.family.latent)

    def linears(self, architecture: Architecture) -> list[Linear]:
        """Those that a bundle holds in FP8. vLLM builds routers unquantized, whatever a checkpoint says.

        It widens an absorbed weight by passing ones through it, which a static input scale would round or clip.
        """
        every = (linear for layer in architecture.layers for linear in layer.linears if linear.kind != "router")
        return [
            linear
            for linear in every
            if self.keeps_source or (not linear.is_absorbed and self.modules.selects(linear.node, linear.vllm_class))
        ]

    def experts(self, architecture: Architecture) -> list[Experts]:
        return [experts for experts in architecture.experts if self.modules.selects(experts.node, EXPERTS_CLASS)]

    def unstacks_experts(self, architecture: Architecture) -> bool:
        """Whether experts that the source stacks in one tensor are stored one by one, each with its scales."""
        return any(experts.names.stacked for experts in self.experts(architecture))

    def selected_modules(self, architecture: Architecture, expert_ranks: int = 1) -> list[str]:
        """Those that INC quantizes on the QUANT_CONFIG route."""
        modules = model_modules(architecture, expert_ranks)
        return [name for name, class_name in modules.items() if self.modules.selects(name, class_name)]


def settle_scheme(wish: Quantization, target: Target, architecture: Architecture) -> Scheme:
    if isinstance(architecture, V4Architecture):
        return _published_scheme(wish, target, architecture.config.label)
    method = wish.chosen_method
    if wish.preset == "dynamic" and not SCALE_METHODS[method].dynamic:
        raise InputError(
            f"The preset dynamic needs per-token scales, and {method} has static ones. Drop one of the two."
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
    scheme = Scheme(target, method, kv_cache, modules, options, _keeps_source(wish, architecture))
    if not scheme.selected_modules(architecture):
        raise InputError("The allow and block lists leave no module to quantize. Widen them.")
    return scheme


def _keeps_source(wish: Quantization, architecture: Architecture) -> bool:
    """DeepSeek publishes blocks that are made for dynamic activations."""
    is_published = architecture.family.latent and architecture.source_block == KEPT_BLOCK
    return is_published and wish.preset == "dynamic" and not _needing_new_rounding(wish)


def _needing_new_rounding(wish: Quantization) -> list[str]:
    lists = ("allow_names", "allow_types", "block_names", "block_types")
    keys = ("scale_method", *lists, "sensitivity", "keep_share", "max_kl")
    return [key for key in keys if getattr(wish, key) != getattr(Quantization(), key)]


def _published_scheme(wish: Quantization, target: Target, label: str) -> Scheme:
    """The method stands for what these models do anyway: weights keep their scales, and each token gets its own."""
    if (
        keys := _needing_new_rounding(wish)
        + ["inc_options"] * bool(wish.inc_options)
        + ["kv_cache"] * (wish.kv_cache == "bf16")
    ):
        raise InputError(
            f"{label} comes quantized, and Kiln keeps its weights and caches so. Unset quantization.{keys[0]}."
        )
    return Scheme(target, "maxabs_pcs_pow2", "fp8", ModuleFilter(), keeps_source=True)


def check_bundle_loads(scheme: Scheme, architecture: Architecture) -> None:
    """Refuse what stock vLLM or vllm-gaudi would not load."""
    if not (scheme.keeps_source or scheme.linears(architecture) or scheme.experts(architecture)):
        raise InputError("The allow and block lists leave no weight that a bundle can hold in FP8. Widen them.")
    if scheme.experts(architecture) and scheme.method.per_row != scheme.method.dynamic:
        raise InputError(
            f"Stock vLLM cannot load experts quantized by {scheme.scale_method}: it takes per-tensor weights with "
            "static activations, or per-row weights with dynamic ones. Use maxabs_hw or maxabs_pcs_pow2."
        )


def check_blocks_split(scheme: Scheme, architecture: Architecture, tp: int, expert_parallel: bool) -> None:
    """vLLM cuts a matrix only between its blocks."""
    if not scheme.keeps_source or tp == 1:
        return
    cut = (linear for linear in scheme.linears(architecture) if linear.kind in ("column", "row"))
    widths = {span.size for linear in cut for span in linear.spans}
    widths |= {experts.width for experts in architecture.experts if not expert_parallel}
    if uneven := sorted(width for width in widths if width % (tp * KEPT_BLOCK[0])):
        raise InputError(
            f"{tp} ranks would cut through the source's FP8 blocks, in a matrix {uneven[0]} wide. "
            "Use fewer ranks, or set scale_method to maxabs_pcs_pow2, which rounds the weights anew."
        )
