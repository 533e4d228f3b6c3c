"""The linears of DeepSeek V2 and V3's attention."""

from dataclasses import replace
from typing import Any

from kiln.core.errors import InputError
from kiln.core.models.layers import Latent, Linear, Span

EXPERT_COUNTS = ("n_routed_experts", "n_shared_experts")


def latent_widths(config: Any) -> Latent:
    if not all(getattr(config, key, 1) for key in EXPERT_COUNTS) or getattr(config, "moe_layer_freq", 1) != 1:
        raise InputError(
            "Kiln reads DeepSeek models that have routed and shared experts in every layer after the dense ones. "
            "Check moe_layer_freq, n_routed_experts and n_shared_experts in config.json."
        )
    return Latent(config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim, config.v_head_dim)


def latent_linears(attention: str, module: str, config: Any, latent: Latent) -> tuple[Linear, ...]:
    hidden, heads, query_rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank

    def linear(name: str, kind: Any, inputs: int, **members: Span) -> Linear:
        return Linear(
            f"{attention}.{name}",
            kind,
            tuple(f"{attention}.{member}" for member in members),
            tuple(f"{module}.{member}" for member in members),
            (sum(span.size for span in members.values()), inputs),
            tuple(members.values()),
        )

    queries, values = Span(heads * (latent.plain + latent.rotary), heads), Span(heads * latent.value, heads)
    cached, expanded = Span(latent.rank + latent.rotary, 1), Span(heads * (latent.plain + latent.value), heads)
    if query_rank:
        members = {"q_a_proj": Span(query_rank, 1), "kv_a_proj_with_mqa": cached}
        first = linear("fused_qkv_a_proj", "replicated", hidden, **members)
        second = linear("q_b_proj", "column", query_rank, q_b_proj=queries)
    else:
        first = linear("q_proj", "column", hidden, q_proj=queries)
        second = linear("kv_a_proj_with_mqa", "replicated", hidden, kv_a_proj_with_mqa=cached)
    expanding = linear("kv_b_proj", "column", latent.rank, kv_b_proj=expanded)
    output = linear("o_proj", "row", values.size, o_proj=values)
    return first, second, replace(expanding, is_absorbed=True), replace(output, shape=(hidden, values.size))
