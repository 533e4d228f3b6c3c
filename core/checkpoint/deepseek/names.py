"""The tensors of DeepSeek V4 and V4.1, by their published names: what transformers calls them, and their shapes."""

import re
from collections.abc import Iterator

from kiln.core.checkpoint.deepseek.config import V4Config

_KIND = r"(?:weight|scale)"
ROUTED_EXPERT = re.compile(rf"(?P<experts>(?:mtp|layers)\.\d+\.ffn\.experts)\.\d+\.w[1-3]\.{_KIND}")
LOOKUP_TABLE = re.compile(rf"layers\.\d+\.engram\.embed\.{_KIND}")
Shape = tuple[int, ...]

# In this order. `save_pretrained` writes a mixture of both spellings, so each rule stands alone.
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^lm_head\.", "head."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
        (r"\.input_layernorm\.", ".attn_norm."),
        (r"\.post_attention_layernorm\.", ".ffn_norm."),
        (r"\.self_attn\.", ".attn."),
        (r"\.mlp\.", ".ffn."),
        (r"\.compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj|wq_b)\.", r".indexer.\1."),
        (r"\.compressor\.indexer\.", ".indexer.compressor."),
        (r"\.compressor\.kv_norm\.", ".compressor.norm."),
        (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
        (r"\.position_bias$", ".ape"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
        (r"\.q_a_norm\.", ".q_norm."),
        (r"\.sinks$", ".attn_sink"),
        (r"\.(q_a|q_b|kv|o_a|o_b)_proj\.", r".w\1."),
        (r"\.gate_proj\.", ".w1."),
        (r"\.down_proj\.", ".w2."),
        (r"\.up_proj\.", ".w3."),
        (r"\.e_score_correction_bias$", ".bias"),
        (r"\.weight_scale(_inv)?$", ".scale"),
    )
]


def published_name(name: str) -> str:
    if ROUTED_EXPERT.fullmatch(name) or not name.removeprefix("model.").startswith(
        ("layers.", "mtp.", "embed", "lm_", "hc_", "norm.", "head.")
    ):
        return name
    for pattern, replacement in _RENAMES:
        name = pattern.sub(replacement, name)
    return name


def scale_of(weight: str) -> str:
    return weight.removesuffix("weight") + "scale"


def model_shapes(config: V4Config) -> dict[str, Shape]:
    """The shape of every tensor that the text model computes with, however it is quantized, but for scales."""
    hidden, streams = config.hidden_size, config.hc_mult
    shapes: dict[str, Shape] = {f"{name}.weight": (config.vocab_size, hidden) for name in ("embed", "head")}
    shapes["norm.weight"] = (hidden,)
    if not config.is_v41:
        shapes |= {"hc_head_fn": (streams, streams * hidden), "hc_head_base": (streams,), "hc_head_scale": (1,)}
    for index in range(config.num_hidden_layers):
        parts = (*_attention(config, index), *_experts(config, index), *_engram(config, index))
        shapes |= {f"layers.{index}.{name}": shape for name, shape in parts}
        for block in ("attn", "ffn"):
            mixes, prefix = (2 + streams) * streams, f"layers.{index}.hc_{block}"
            shapes |= {f"{prefix}_fn": (mixes, streams * hidden), f"{prefix}_base": (mixes,), f"{prefix}_scale": (3,)}
            shapes[f"layers.{index}.{block}_norm.weight"] = (hidden,)
    return shapes


def _attention(config: V4Config, index: int) -> Iterator[tuple[str, Shape]]:
    hidden, width, role = config.hidden_size, config.head_dim, config.roles[index]
    outputs, narrowed = config.num_attention_heads * width, config.o_groups * config.o_lora_rank
    yield "attn.wq_a.weight", (config.q_lora_rank, hidden)
    yield "attn.q_norm.weight", (config.q_lora_rank,)
    yield "attn.wq_b.weight", (outputs, config.q_lora_rank)
    yield "attn.wkv.weight", (width, hidden)
    yield "attn.kv_norm.weight", (width,)
    yield "attn.attn_sink", (config.num_attention_heads,)
    yield "attn.wo_a.weight", (narrowed, outputs // config.o_groups)
    yield "attn.wo_b.weight", (hidden, narrowed)
    if role.pool_source == index:
        yield from _compressor(config, index, "attn.compressor", width)
    if role.index_source == index:
        yield "attn.indexer.wq_b.weight", (config.index_n_heads * config.index_head_dim, config.q_lora_rank)
        yield "attn.indexer.weights_proj.weight", (config.index_n_heads, hidden)
        if not config.is_v41:
            yield from _compressor(config, index, "attn.indexer.compressor", config.index_head_dim)
        elif role.pool_source == index:
            yield "attn.indexer.wk.weight", (config.index_head_dim, width)
            yield "attn.indexer.k_norm.weight", (config.index_head_dim,)


def _compressor(config: V4Config, index: int, prefix: str, width: int) -> Iterator[tuple[str, Shape]]:
    role = config.roles[index]
    projected = width * (2 if role.index_source == index and not config.is_v41 else 1)  # V4's windows overlap there
    yield f"{prefix}.norm.weight", (width,)
    yield f"{prefix}.wkv.weight", (projected, config.hidden_size)
    if role.ratio > 1 or not config.is_v41:
        yield f"{prefix}.wgate.weight", (projected, config.hidden_size)
    if not config.is_v41:
        yield f"{prefix}.ape", (role.ratio, projected)


def _experts(config: V4Config, index: int) -> Iterator[tuple[str, Shape]]:
    hidden, width, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    yield "ffn.gate.weight", (count, hidden)
    if config.roles[index].routed_by_table:
        yield "ffn.gate.tid2eid", (config.vocab_size, config.num_experts_per_tok)
    else:
        yield "ffn.gate.bias", (count,)
    for expert in ("shared_experts", *(f"experts.{number}" for number in range(count))):
        yield f"ffn.{expert}.w1.weight", (width, hidden)
        yield f"ffn.{expert}.w3.weight", (width, hidden)
        yield f"ffn.{expert}.w2.weight", (hidden, width)


def _engram(config: V4Config, index: int) -> Iterator[tuple[str, Shape]]:
    if index in config.engram_layer_ids:
        hidden, streams, width = config.hidden_size, config.hc_mult, config.engram_head_dim
        hashes = (config.engram_max_ngram_size - 1) * config.engram_n_heads
        yield "engram.embed.weight", (config.engram_num_embeddings[config.engram_layer_ids.index(index)], width)
        yield "engram.wkv.weight", ((streams + 1) * hidden, hashes * width)
        yield "engram.q_weight", (streams, hidden)
        yield "engram.k_weight", (streams, hidden)
