"""Model families as data, found by the `model_type` in config.json."""

from dataclasses import dataclass

from kiln.core.errors import InputError


@dataclass(frozen=True)
class MoeNames:
    """Where a sparse block keeps its parts, relative to the decoder layer."""

    block: str  # in the checkpoint
    module: str  # the same block in transformers
    projections: tuple[str, str, str]  # gate, up and down of one expert
    width_key: str  # the config entry for one expert's inner width
    router: str = "gate"  # in the checkpoint
    router_module: str = "gate"  # in transformers
    stacked: tuple[str, str] | None = None  # [E, 2 * width, hidden] and [E, hidden, width], if stored that way
    shared_expert: bool = False  # Qwen's, behind a gate of its own


@dataclass(frozen=True)
class Family:
    """What sets a family's decoder layers apart from Llama's."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    moe: MoeNames | None = None
    latent: bool = False  # DeepSeek's: latent attention (MLA), dense layers first, and shared experts without a gate


_QWEN_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_NUMBERED_PROJECTIONS = ("w1", "w3", "w2")
_DEEPSEEK = Family(moe=MoeNames("mlp", "mlp", _QWEN_PROJECTIONS, "moe_intermediate_size"), latent=True)

FAMILIES: dict[str, Family] = {
    "llama": Family(),
    "mistral": Family(),
    "granite": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "gemma": Family(),
    "gemma2": Family(),
    "gemma3_text": Family(),
    "phi3": Family(qkv=("qkv_proj",), gate_up=("gate_up_proj",)),
    "mixtral": Family(moe=MoeNames("block_sparse_moe", "mlp", _NUMBERED_PROJECTIONS, "intermediate_size")),
    "qwen2_moe": Family(moe=MoeNames("mlp", "mlp", _QWEN_PROJECTIONS, "moe_intermediate_size", shared_expert=True)),
    "qwen3_moe": Family(moe=MoeNames("mlp", "mlp", _QWEN_PROJECTIONS, "moe_intermediate_size")),
    "granitemoe": Family(
        moe=MoeNames(
            "block_sparse_moe",
            "block_sparse_moe",
            _NUMBERED_PROJECTIONS,
            "intermediate_size",
            router="router.layer",
            router_module="router",
            stacked=("input_linear", "output_linear"),
        )
    ),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,  # and R1
}
OWN_FORMAT_FAMILIES = ("deepseek_v4", "deepseek_v41")  # kiln.core.checkpoint.deepseek reads these


def find_family(model_type: object) -> Family:
    if model_type == "deepseek_v32":
        raise InputError(
            "This is DeepSeek V3.2, whose sparse attention Kiln does not have, so its ranges would be wrong. "
            "Use V3, V3.1, R1, V4 or V4.1."
        )
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(
            f"config.json has model_type {model_type!r}. Kiln does not know how vLLM names and shards that family's "
            "layers, so its scales could not be trusted. "
            f"Known families: {', '.join([*FAMILIES, *OWN_FORMAT_FAMILIES])}."
        )
    return FAMILIES[model_type]
