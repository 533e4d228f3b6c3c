"""How large a V4 or V4.1 model and its state are, from the config alone."""

import math
from dataclasses import dataclass

from kiln.core.checkpoint.deepseek.config import V4Config
from kiln.core.checkpoint.deepseek.names import LOOKUP_TABLE, ROUTED_EXPERT, model_shapes

_FP8 = ("attn.wq_a.", "attn.wkv.", ".wq_b.", ".wo_a.", ".wo_b.", "_experts.", ".experts.", "engram.wkv.")
_IN_SIDECARS = (".attn.wq_b.", ".wo_a.", ".wo_b.", "engram.wkv.")
SCALE_SHARE = 1 / 32  # bytes for each weight, in MXFP4 and in Engram tables


@dataclass(frozen=True)
class WeightSizes:
    """The size of the text model. Draft layers and a vision tower are not in its config."""

    parameters: int
    card_bytes: int
    host_bytes: int  # Engram tables
    sidecar_bytes: int


def weight_sizes(config: V4Config) -> WeightSizes:
    parameters, on_cards, on_host, copied = 0, 0.0, 0.0, 0
    for name, shape in model_shapes(config).items():
        parameters += (count := math.prod(shape))
        if config.expert_dtype == "fp4" and ROUTED_EXPERT.fullmatch(name):
            on_cards += count * (1 / 2 + SCALE_SHARE)
        elif LOOKUP_TABLE.fullmatch(name):
            on_host += count * (1 + SCALE_SHARE)
        elif not name.endswith(".weight"):
            on_cards += 4 * count
        else:
            on_cards += count * (1 if config.quant_method and any(part in name for part in _FP8) else 2)
            if config.is_v41 and any(part in name for part in _IN_SIDECARS):
                copied += count
    return WeightSizes(parameters, round(on_cards), round(on_host), copied)


def lasting_values(config: V4Config) -> int:
    """What a token leaves for the rest of its request: its share of every summary and index key."""
    pooling = [role for index, role in enumerate(config.roles) if role.pool_source == index]
    widths = (
        (config.head_dim + (0 if role.index_source is None else config.index_head_dim), role.ratio) for role in pooling
    )
    return math.ceil(sum(width / ratio for width, ratio in widths))


def page_tokens(config: V4Config, least: int) -> int:
    """The tokens in a page. It holds whole summaries, so a cached prefix ends where every pooling does."""
    return math.lcm(least, *(role.ratio for role in config.roles if role.ratio))


def recent_tokens(config: V4Config) -> int:
    """How far back any layer reads single tokens, the current one included."""
    pooled = (role.ratio * (1 if role.index_source is None else 2) for role in config.roles)
    return max(config.sliding_window, config.engram_max_ngram_size, *pooled)


def cpu_state_bytes(config: V4Config, length: int, requests: int, block_size: int, step_tokens: int) -> int:
    """The bytes of state with which the CPU backend runs this many requests at once, in steps of `step_tokens`."""
    page, widest = page_tokens(config, block_size), 16 * config.head_dim  # a token's two gated halves, in float32
    block = max(2 * lasting_values(config), widest)  # for each token: every page is as large as the largest
    pooling = sum(role.pool_source == index for index, role in enumerate(config.roles))
    recent = 2 * config.head_dim * len(config.roles) + pooling * (widest + 16 * config.index_head_dim)
    held = (requests + 1) * (recent_tokens(config) + 2 * page) + min(step_tokens, length * requests)
    return (requests + 1) * (length + page) * block + held * (2 * recent + block)  # pages are at least half full
