"""A model's layers: their names in the checkpoint, which linears are fused, and how they are sharded."""

import re
from functools import cached_property
from typing import Any

from kiln.core.checkpoint.depth import MAX_LAYERS
from kiln.core.errors import InputError
from kiln.core.models.blueprint import Blueprint, blueprint_of, parse_config
from kiln.core.models.families import FAMILIES, Family
from kiln.core.models.layers import Experts, Latent, Layer
from kiln.core.models.reading import read_layer

HEAD = "lm_head"  # in statistics and INC's files, whatever a checkpoint calls it
# The largest value of each key. transformers and Kiln make an object for each layer, and for each expert.
LARGEST = {
    **dict.fromkeys(
        ("num_hidden_layers", "n_layer", "depth", "num_attention_heads", "decoder_sparse_step"), MAX_LAYERS
    ),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4096),
    **dict.fromkeys(("hidden_size", "intermediate_size"), 1 << 20),
    "vocab_size": 1 << 24,
}
MAX_EXPERTS = 200_000  # over all layers
CHOSEN_COUNTS = ("num_experts_per_tok", "top_k_experts", "moe_topk")
DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules")
DRAFT_MODULE = r"(.*\.)?mtp(\..*)?$"


class Architecture:
    """The description of a model, built from config.json alone."""

    def __init__(self, raw_config: dict[str, Any], source_block: tuple[int, ...] | None = None) -> None:
        """`source_block` is the shape of the weights that share a scale in the source, if that is block FP8."""
        self.raw_config, self.source_block = raw_config, source_block
        self.model_type = str(raw_config.get("model_type"))
        self.family = FAMILIES.get(self.model_type, Family())
        _check_sizes(raw_config)
        self.config = self._read_config()  # the language model's
        self.hidden: int = getattr(self.config, "hidden_size", 0)
        self.heads: int = getattr(self.config, "num_attention_heads", 0)
        self.max_positions: int = getattr(self.config, "max_position_embeddings", 0)
        if not (self.hidden and self.heads and self.max_positions):
            raise InputError(f"Kiln takes decoders that have attention with positions, and {self.model_type} has none.")

    @property
    def blueprint(self) -> Blueprint:
        return blueprint_of(self.raw_config)

    @cached_property
    def layers(self) -> tuple[Layer, ...]:
        return tuple(read_layer(self.blueprint, self.family, self.config, layer) for layer in self.blueprint.layers)

    @cached_property
    def attention_layers(self) -> tuple[Layer, ...]:
        return tuple(layer for layer in self.layers if layer.attention)

    @property
    def latent(self) -> Latent | None:
        return next((layer.latent for layer in self.layers if layer.latent), None)

    @property
    def kv_heads(self) -> int:
        return min((layer.kv_heads for layer in self.layers if layer.kv_heads), default=1)

    @property
    def shares_cache(self) -> bool:
        """Whether a layer reads the keys and values of an earlier one."""
        return any(not layer.kv_heads for layer in self.attention_layers)

    @cached_property
    def embedding(self) -> str:
        return self.blueprint.module_name(self.blueprint.embedding)

    @cached_property
    def final_norm(self) -> str:
        """Empty if it has no weight."""
        norm = self.blueprint.final_norm
        return "" if getattr(norm, "weight", None) is None else self.blueprint.module_name(norm)

    @cached_property
    def head(self) -> str:
        return self.blueprint.module_name(self.blueprint.head)

    @cached_property
    def tied(self) -> bool:
        return self.blueprint.head.weight is self.blueprint.embedding.weight

    @cached_property
    def sees_images(self) -> bool:
        return bool(self.raw_config.get("vision_config"))

    @cached_property
    def outer_size(self) -> int:
        """The weights outside the layers: the embeddings, the head and any towers."""
        matrices = (weight.numel() for weight in self.blueprint.model.parameters() if weight.ndim > 1)
        return sum(matrices) - sum(layer.size for layer in self.layers)

    @cached_property
    def draft_patterns(self) -> list[str]:
        """Of the names in layers for speculative decoding, which the model itself does not load."""
        depth, stem = len(self.layers), re.escape(self.layers[0].name.removesuffix("0"))
        drafts = max(int(getattr(self.config, key, None) or self.raw_config.get(key) or 0) for key in DRAFT_COUNTS)
        numbered = [rf"{stem}{index}\..*" for index in range(depth, depth + min(drafts, MAX_LAYERS))]
        return numbered if self.family.has_nodes else [*numbered, DRAFT_MODULE]

    def is_draft(self, name: str) -> bool:
        return any(re.match(pattern, name) for pattern in self.draft_patterns)

    @property
    def cached_values(self) -> int:
        """The number of values that one token leaves in the KV cache, over all layers."""
        return sum(layer.cached_values for layer in self.layers)

    def active_size(self, layer: Layer) -> int:
        """The weights of a layer that one token is multiplied with."""
        if not (experts := layer.experts):
            return layer.size
        stated = (getattr(self.config, key, None) for key in CHOSEN_COUNTS)
        chosen = next(filter(None, stated), experts.count)
        chosen = chosen[layer.index] if isinstance(chosen, list) else chosen
        return layer.size - experts.size + experts.size * min(int(chosen), experts.count) // experts.count

    @property
    def long_rope_beyond(self) -> int | None:
        """With LongRoPE, the context past which it takes its long factors."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    def rope_factors(self, context: int | None) -> str | None:
        """With LongRoPE, the factors that vLLM takes at every position, under this served limit."""
        beyond = self.long_rope_beyond
        return None if not (beyond and context) else "long_factor" if context > beyond else "short_factor"

    def config_at(self, context: int | None) -> Any:
        """The whole model's config, with which transformers computes as a server with this limit does."""
        config = parse_config(self.raw_config)
        if factors := self.rope_factors(context):
            rope = config.get_text_config().rope_parameters
            rope |= dict.fromkeys(("short_factor", "long_factor"), rope[factors])
        return config

    @cached_property
    def experts(self) -> tuple[Experts, ...]:
        return tuple(layer.experts for layer in self.layers if layer.experts)

    def cache_bytes(self, length: int, requests: int, block: int, step_tokens: int) -> int:
        """A BF16 cache for this many requests at once, with room to spare for partly filled blocks."""
        states = 4 * sum(layer.state_values for layer in self.layers)  # in float32
        # vLLM makes a page of keys and values as large as a state, and holds two of those for a request.
        return (2 * self.cached_values * (length + 4 * block) + 4 * states) * (requests + 1)

    def parallel_sizes(self, expert_parallel: bool = False) -> list[int]:
        """Every tensor parallel size that vLLM accepts for this model."""
        divisible = {self.heads} | {experts.count if expert_parallel else experts.width for experts in self.experts}
        for layer in self.layers:
            divisible |= {linear.spans[0].units for linear in layer.linears if linear.kind in ("column", "row")}
        return [
            size
            for size in range(1, self.heads + 1)
            if all(units % size == 0 for units in divisible)
            and (self.kv_heads % size == 0 or size % self.kv_heads == 0)
        ]

    def check_parallel_size(self, size: int, expert_parallel: bool, stages: int = 1) -> None:
        if stages > len(self.layers):
            depth = len(self.layers)
            raise InputError(f"{depth} layers cannot fill {stages} pipeline stages. The sizes that fit: 1 to {depth}.")
        if expert_parallel and not self.experts:
            raise InputError("Expert parallelism was asked for, but this model has no experts. Turn it off.")
        if size not in (sizes := self.parallel_sizes(expert_parallel)):
            experts = f", {self.experts[0].count} experts" if expert_parallel else ""
            raise InputError(
                f"This model ({self.heads} heads, {self.kv_heads} KV heads{experts}) cannot be split over {size} "
                f"ranks. The tensor parallel sizes that fit: {', '.join(map(str, sizes))}."
            )

    def _read_config(self) -> Any:
        return parse_config(self.raw_config).get_text_config()


def _check_sizes(raw_config: dict[str, Any]) -> None:
    for part in raw_config.values():
        if isinstance(part, dict):
            _check_sizes(part)
    sizes = {key: size for key in LARGEST if isinstance(size := raw_config.get(key), int)}
    for key, size in sizes.items():
        least = 0 if key.endswith("experts") else 1  # a dense member of a sparse family
        if not least <= size <= LARGEST[key]:
            raise InputError(f"config.json has {key} {size:,}; Kiln takes 1 to {LARGEST[key]:,}. Check the file.")
    experts = max((size for key, size in sizes.items() if key.endswith("experts")), default=0)
    if experts * sizes.get("num_hidden_layers", 1) > MAX_EXPERTS:
        raise InputError(f"config.json has over {MAX_EXPERTS:,} experts in all its layers. Check the file.")
