"""config.json of DeepSeek V4 or V4.1, as published or as transformers writes it, in one form."""

from functools import cached_property
from itertools import combinations, pairwise
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kiln.core.checkpoint.depth import MAX_LAYERS, stage_depths
from kiln.core.errors import InputError

MODEL_TYPES = ("deepseek_v4", "deepseek_v41")
INDEXED, POOLED = "compressed_sparse_attention", "heavily_compressed_attention"
Size = Annotated[int, Field(ge=1, le=1 << 24)]
Positive = Annotated[float, Field(gt=0)]


class LayerRole(NamedTuple):
    ratio: int = 0  # tokens in each summary that the layer attends to beside its window; 0 for none
    pool_source: int | None = None  # the layer that makes those summaries
    index_source: int | None = None  # the layer that chooses among them; None if all are used
    routed_by_table: bool = False


class Rope(BaseModel):
    rope_type: Literal["default", "yarn"] = "default"
    rope_theta: Positive
    factor: Positive = 1
    original_max_position_embeddings: Size | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    attention_factor: Annotated[float, Field(ge=1, le=1)] = 1


class V4Config(BaseModel):
    """The config of V4 or V4.1. Names are those of config.json, and defaults transformers'."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_type: Literal["deepseek_v4", "deepseek_v41"]
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)]
    max_position_embeddings: Size = 1 << 20
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: Literal[False] = False

    num_attention_heads: Size
    head_dim: Size = 512
    qk_rope_head_dim: Annotated[int, Field(ge=2, multiple_of=2)]
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    sliding_window: Size = 128
    window_rope: Rope  # of layers without summaries
    pooled_rope: Rope
    roles: tuple[LayerRole, ...]
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: Size = 512
    candidate_source_layer_id: int = -1
    candidate_topk_blocks: Size = 1
    candidate_block_size: Size = 1

    n_routed_experts: Annotated[int, Field(ge=1, le=4096)]
    n_shared_experts: Literal[1] = 1
    num_experts_per_tok: Size = 6
    moe_intermediate_size: Size
    scoring_func: Literal["sqrtsoftplus", "softmax", "sigmoid"] = "sqrtsoftplus"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10
    hidden_act: Literal["silu"] = "silu"

    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Positive = 1e-6

    engram_layer_ids: tuple[Annotated[int, Field(ge=0)], ...] = ()
    engram_num_embeddings: tuple[int, ...] = ()
    engram_max_ngram_size: Annotated[int, Field(ge=2, le=16)] = 4
    engram_n_heads: Annotated[int, Field(ge=1, le=256)] = 8
    engram_head_dim: Annotated[int, Field(ge=32, multiple_of=32)] = 256
    engram_vocab_size: Annotated[int, Field(ge=2, le=1 << 31)] = 2
    engram_compressed_vocab_size: Size = 1
    engram_pad_token_id: Annotated[int, Field(ge=0)] = 0

    quant_method: Literal["fp8"] | None = None
    weight_block_size: tuple[Size, Size] = (128, 128)
    expert_dtype: str | None = None

    @property
    def num_key_value_heads(self) -> int:
        return 1

    @property
    def is_v41(self) -> bool:
        return self.model_type == "deepseek_v41"

    @property
    def label(self) -> str:
        return "DeepSeek V4.1" if self.is_v41 else "DeepSeek V4"

    @cached_property
    def stage_starts(self) -> list[int]:
        """The layers at which a later pipeline stage can begin: none from there on reads an earlier one's state."""
        oldest = [self._oldest_source(index) for index in range(len(self.roles))]
        return [start for start in range(1, len(oldest)) if min(oldest[start:]) == start]

    def stage_layers(self, stages: int) -> list[range]:
        """Each pipeline stage's layers: as vLLM shares them out if that is possible, or else as evenly as it is."""
        depth = self.num_hidden_layers
        depths = stage_depths(depth, stages)
        cuts = tuple(sum(depths[:stage]) for stage in range(1, stages))
        if not set(cuts) <= set(self.stage_starts):
            options = combinations(self.stage_starts, stages - 1)
            cuts = min(options, key=lambda cuts: sum((b - a) ** 2 for a, b in pairwise((0, *cuts, depth))))
        return [range(start, stop) for start, stop in pairwise((0, *cuts, depth))]

    def _oldest_source(self, index: int) -> int:
        role, candidates = self.roles[index], self.candidate_source_layer_id
        sources = [index, role.pool_source, role.index_source]
        sources += [candidates] if role.index_source == index and 0 <= candidates < index else []
        return min(source for source in sources if source is not None)


def is_v4_config(raw_config: dict[str, Any]) -> bool:
    return raw_config.get("model_type") in MODEL_TYPES


def parse_v4_config(raw_config: dict[str, Any]) -> V4Config:
    try:
        flat = raw_config | (raw_config.get("text_config") or {}) | (raw_config.get("quantization_config") or {})
        flat = {key: value for key, value in flat.items() if value is not None}
        flat["model_type"] = raw_config["model_type"]
        if not 1 <= flat["num_hidden_layers"] <= MAX_LAYERS:
            raise ValueError(f"num_hidden_layers must be 1 to {MAX_LAYERS}")
        rotary = int(flat.get("head_dim", 512) * flat.get("partial_rotary_factor", 1 / 8))
        roles = _v41_roles(flat) if flat["model_type"] == "deepseek_v41" else _v4_roles(flat)
        config = V4Config.model_validate({"qk_rope_head_dim": rotary, **flat, **_ropes(flat), "roles": roles})
        _check_consistent(config)
        return config
    except ValidationError as error:
        detail = f"{'.'.join(map(str, error.errors()[0]['loc']))}: {error.errors()[0]['msg']}"
    except KeyError as error:
        detail = f"{error} is missing or unknown"
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        detail = str(error)
    raise InputError(
        f"config.json is not a {raw_config['model_type']} config that Kiln can use ({detail}). Give the published one."
    )


def _v4_roles(flat: dict[str, Any]) -> list[LayerRole]:
    depth = flat["num_hidden_layers"]
    rates = {
        "sliding_attention": 0,
        INDEXED: flat.get("compress_rate_csa", 4),
        POOLED: flat.get("compress_rate_hca", 128),
    }
    rates |= flat.get("compress_rates", {})
    by_ratio = {0: "sliding_attention", 4: INDEXED, 128: POOLED}
    kinds = flat.get("layer_types") or [by_ratio[ratio] for ratio in flat["compress_ratios"]]
    by_table = [kind == "hash_moe" for kind in flat.get("mlp_layer_types", ())]
    by_table = by_table or [index < flat.get("num_hash_layers", 3) for index in range(depth)]
    return [
        LayerRole(rates[kind], index if rates[kind] else None, index if kind == INDEXED else None, by_table[index])
        for index, kind in enumerate(kinds[:depth])
    ]


def _v41_roles(flat: dict[str, Any]) -> list[LayerRole]:
    def latest(key: str, index: int) -> int:
        source = max((source for source in flat[key] if source <= index), default=None)
        if source is None or ratios[source] != ratios[index]:
            raise ValueError(f"{key} names no layer whose summaries layer {index} can use")
        return int(source)

    ratios = flat["compress_ratios"][: flat["num_hidden_layers"]]
    if not set(ratios) <= {0, 1, 2} or not set(flat["kv_source_layer_ids"]) <= set(flat["index_source_layer_ids"]):
        raise ValueError("compress_ratios must be 0, 1 or 2, and every kv source an index source")
    return [
        LayerRole(ratio, latest("kv_source_layer_ids", index), latest("index_source_layer_ids", index))
        if ratio
        else LayerRole()
        for index, ratio in enumerate(ratios)
    ]


def _ropes(flat: dict[str, Any]) -> dict[str, Any]:
    """The rotary settings of both kinds of layer. Only layers with summaries stretch their positions."""
    given = flat.get("rope_parameters") or flat.get("rope_scaling") or {}
    window = given.get("main") or {"rope_theta": flat.get("rope_theta", 10_000)}
    pooled = given.get("compress") or given | {"rope_theta": flat.get("compress_rope_theta", 160_000)}
    return {"window_rope": window, "pooled_rope": {"rope_type": pooled.get("type", "default")} | pooled}


def _check_consistent(config: V4Config) -> None:
    narrowest = min(config.head_dim, config.index_head_dim)
    rules = {
        "every layer needs an attention type": len(config.roles) == config.num_hidden_layers,
        "a pooling ratio cannot be negative": all(role.ratio >= 0 for role in config.roles),
        "o_groups must divide the heads' outputs": config.num_attention_heads * config.head_dim % config.o_groups == 0,
        "the rotary part is wider than a head": config.qk_rope_head_dim <= narrowest,
        "a token chooses more experts than there are": config.num_experts_per_tok <= config.n_routed_experts,
        "each Engram layer needs a table size": len(config.engram_layer_ids) == len(config.engram_num_embeddings),
        "an Engram layer lies past the last": all(layer < len(config.roles) for layer in config.engram_layer_ids),
    }
    if broken := [complaint for complaint, holds in rules.items() if not holds]:
        raise ValueError(broken[0])
