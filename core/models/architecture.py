"""A model's layers: their names in the checkpoint, which linears are fused, and how they are sharded."""

import copy
from functools import cached_property
from typing import Any

from kiln.core.checkpoint.depth import MAX_LAYERS
from kiln.core.errors import InputError
from kiln.core.models.families import Family, MoeNames, find_family
from kiln.core.models.latent_layers import latent_linears, latent_widths
from kiln.core.models.layers import Experts, Latent, Layer, Linear, Span

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"
# The largest value of each key. transformers and Kiln make an object for each layer, and for each expert.
LARGEST = {
    **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "decoder_sparse_step"), MAX_LAYERS),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4096),
    **dict.fromkeys(("hidden_size", "intermediate_size"), 1 << 20),
    "vocab_size": 1 << 24,
}
MAX_EXPERTS = 200_000  # over all layers


class Architecture:
    """The description of a model, built from config.json alone."""

    def __init__(self, raw_config: dict[str, Any], source_block: tuple[int, ...] | None = None) -> None:
        """`source_block` is the shape of the weights that share a scale in the source, if that is block FP8."""
        self.raw_config, self.source_block = raw_config, source_block
        _check_sizes(raw_config)
        self.family, self.config = self._read_config()
        self.hidden: int = self.config.hidden_size
        self.heads: int = self.config.num_attention_heads
        self.latent = latent_widths(self.config) if self.family.latent else None
        self.kv_heads: int = 1 if self.latent else self.config.num_key_value_heads or self.heads
        self.head_size: int = getattr(self.config, "head_dim", None) or self.hidden // self.heads
        self.tied: bool = bool(self.config.tie_word_embeddings)
        self.max_positions: int = self.config.max_position_embeddings
        depth, latent = self.config.num_hidden_layers, self.latent
        self.layers = tuple(self._deepseek_layer(i, latent) if latent else self._layer(i) for i in range(depth))
        # For speculative decoding. They follow the model's own layers, and the model does not load them.
        drafts = raw_config.get("num_nextn_predict_layers") if latent else 0
        self.draft_layers = range(depth, depth + (drafts or 0))

    @property
    def cached_values(self) -> int:
        """The number of values that one token leaves in the KV cache, over all layers."""
        each = self.latent.rank + self.latent.rotary if self.latent else 2 * self.kv_heads * self.head_size
        return len(self.layers) * each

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
        """A copy of the config, with which transformers computes as a server with this limit does."""
        config = copy.deepcopy(self.config)
        if factors := self.rope_factors(context):
            config.rope_parameters |= dict.fromkeys(("short_factor", "long_factor"), config.rope_parameters[factors])
        return config

    @cached_property
    def experts(self) -> tuple[Experts, ...]:
        return tuple(layer.experts for layer in self.layers if layer.experts)

    def cache_bytes(self, length: int, requests: int, block: int, step_tokens: int) -> int:
        """A BF16 cache for this many requests at once, with room to spare for partly filled blocks."""
        return 2 * self.cached_values * (length + 4 * block) * (requests + 1)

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

    def _read_config(self) -> tuple[Family, Any]:
        return find_family(self.raw_config.get("model_type")), _parse_config(self.raw_config)

    def _layer(self, index: int) -> Layer:
        name = f"model.layers.{index}"
        q = Span(self.heads * self.head_size, self.heads)
        kv = Span(self.kv_heads * self.head_size, self.kv_heads)
        attention = (
            self._column(name, "self_attn", "qkv_proj", self.family.qkv, (q, kv, kv)),
            self._row(name, "self_attn.o_proj", q),
        )
        moe = self.family.moe
        dense_here = index in (getattr(self.config, "mlp_only_layers", None) or ())
        if moe is None or dense_here or (index + 1) % getattr(self.config, "decoder_sparse_step", 1):
            return Layer(name, attention + self._mlp(name, "mlp", self.config.intermediate_size), None)

        count = getattr(self.config, "num_local_experts", None) or self.config.num_experts
        router = self._router(name, moe, moe.router, moe.router_module, count)
        linears: tuple[Linear, ...] = (*attention, router)
        if moe.shared_expert:
            gate = "shared_expert_gate"
            linears += self._mlp(name, f"{moe.block}.shared_expert", self.config.shared_expert_intermediate_size)
            linears += (self._router(name, moe, gate, gate, 1),)
        return Layer(name, linears, Experts(f"{name}.{moe.block}", moe, count, getattr(self.config, moe.width_key)))

    def _deepseek_layer(self, index: int, latent: Latent) -> Layer:
        name, config, moe = f"model.layers.{index}", self.config, self.family.moe
        attention = latent_linears(name, config, latent)
        if moe is None or index < config.first_k_dense_replace:
            return Layer(name, attention + self._mlp(name, "mlp", config.intermediate_size), None, latent)
        count, width = config.n_routed_experts, config.moe_intermediate_size
        router = self._router(name, moe, moe.router, moe.router_module, count)
        shared = self._mlp(name, "mlp.shared_experts", width * config.n_shared_experts)
        return Layer(name, (*attention, router, *shared), Experts(f"{name}.mlp", moe, count, width), latent)

    def _mlp(self, layer: str, block: str, width: int) -> tuple[Linear, ...]:
        span = Span(width, width)
        return (
            self._column(layer, block, "gate_up_proj", self.family.gate_up, (span, span)),
            self._row(layer, f"{block}.down_proj", span),
        )

    def _column(self, layer: str, block: str, fused: str, parts: tuple[str, ...], spans: tuple[Span, ...]) -> Linear:
        members = tuple(f"{layer}.{block}.{part}" for part in parts)
        shape = (sum(span.size for span in spans), self.hidden)
        return Linear(f"{layer}.{block}.{fused}", "column", members, f"{block}.{parts[0]}", shape, spans)

    def _row(self, layer: str, path: str, span: Span) -> Linear:
        name = f"{layer}.{path}"
        return Linear(name, "row", (name,), path, (self.hidden, span.size), (span,))

    def _router(self, layer: str, moe: MoeNames, stored: str, module: str, rows: int) -> Linear:
        name = f"{layer}.{moe.block}.{stored}"
        spans = (Span(rows, 1),)  # one unit: every rank holds all of it
        return Linear(name, "router", (name,), f"{moe.module}.{module}", (rows, self.hidden), spans)


def _check_sizes(raw_config: dict[str, Any]) -> None:
    sizes = {key: size for key in LARGEST if isinstance(size := raw_config.get(key), int)}
    for key, size in sizes.items():
        if not 1 <= size <= LARGEST[key]:
            raise InputError(f"config.json has {key} {size:,}; Kiln takes 1 to {LARGEST[key]:,}. Check the file.")
    experts = max((size for key, size in sizes.items() if key.endswith("experts")), default=0)
    if experts * sizes.get("num_hidden_layers", 1) > MAX_EXPERTS:
        raise InputError(f"config.json has over {MAX_EXPERTS:,} experts in all its layers. Check the file.")


def _parse_config(raw_config: dict[str, Any]) -> Any:
    """Fill in the family's defaults. Only transformers' own classes are used, never code from the checkpoint."""
    from transformers import AutoConfig

    try:
        return AutoConfig.for_model(**raw_config)
    except Exception as error:  # its validators raise several unrelated types
        detail = " ".join(str(error).split())
        raise InputError(f"config.json is not a valid {raw_config['model_type']} config: {detail}") from None
