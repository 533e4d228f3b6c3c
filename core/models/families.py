"""What cannot be read from a model's classes, by the `model_type` in config.json. A family needs no row to be taken."""

from dataclasses import dataclass, replace

from kiln.core.errors import InputError


@dataclass(frozen=True)
class Family:
    models: str = ""  # for people. A family without a row has none, and each plan proves its layer-by-layer pass
    packs: bool = False  # samples may share a sequence: only attention mixes tokens, and its window is the config's
    fp8_cache: bool = False  # vLLM's class loads the scales of the KV cache
    has_nodes: bool = False  # vllm-gaudi's names and shards are checked, which INC's files and rank files rest on
    # The names under which vLLM loads gate, up and down of one expert, where the source stacks them.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    loads_unstacked: bool = True  # whether transformers takes experts one by one, where the source stacks them
    stacks: bool = False  # its experts are published in transformers' stacks, though that saves them one by one
    transposes: bool = (
        False  # vLLM reads stacked experts as [experts, in, out], and transformers writes them either way
    )


_CHECKED = Family(packs=True, fp8_cache=True, has_nodes=True)
_PLAIN = Family(packs=True, fp8_cache=True)
_NUMBERED = ("w1", "w3", "w2")

FAMILIES: dict[str, Family] = {
    "llama": replace(_CHECKED, models="Llama up to 3.3, SmolLM2, Bielik"),
    "mistral": replace(_CHECKED, models="Mistral, Ministral"),
    "granite": replace(_CHECKED, models="Granite 3"),
    "qwen2": replace(_CHECKED, models="Qwen2, Qwen2.5"),
    "qwen3": replace(_CHECKED, models="Qwen3"),
    "gemma": replace(_CHECKED, models="Gemma"),
    "gemma2": replace(_CHECKED, models="Gemma 2"),
    "gemma3_text": replace(_CHECKED, models="Gemma 3, text only"),
    "phi3": replace(_CHECKED, models="Phi-3, Phi-4"),
    "mixtral": replace(_CHECKED, models="Mixtral"),
    "qwen2_moe": replace(_CHECKED, models="Qwen2 MoE"),
    "qwen3_moe": replace(_CHECKED, models="Qwen3 MoE"),
    "granitemoe": replace(_CHECKED, models="Granite MoE", projections=_NUMBERED),
    "deepseek_v2": replace(_CHECKED, models="DeepSeek V2"),
    "deepseek_v3": replace(_CHECKED, models="DeepSeek V3, R1"),
    "olmo2": replace(_PLAIN, models="OLMo 2"),
    "smollm3": replace(_PLAIN, models="SmolLM3"),
    "nemotron": replace(_PLAIN, models="Nemotron, Minitron"),
    "gpt_bigcode": Family("Granite Code 20B and 34B, StarCoder", packs=True),
    "hunyuan_v1_dense": replace(_PLAIN, models="Hunyuan 7B"),
    "hunyuan_v1_moe": replace(_PLAIN, models="Hunyuan A13B"),
    "glm4_moe": replace(_PLAIN, models="GLM 4.5 to 4.7"),
    "minimax_m2": replace(_PLAIN, models="MiniMax M2"),
    "gpt_oss": replace(_PLAIN, models="gpt-oss"),
    "llama4_text": Family("Llama 4, text only", fp8_cache=True),
    "qwen3_next": Family("Qwen3-Next"),
    "granitemoehybrid": Family("Granite 4", loads_unstacked=False),
    "nemotron_h": Family("Nemotron-H, Nemotron 3"),
    "qwen3_5": Family("Qwen3.5"),
    "qwen3_5_moe": Family("Qwen3.5 MoE, Qwen3.6", stacks=True),
    "qwen2_5_vl": Family("Qwen2.5-VL", fp8_cache=True),
    "qwen3_vl": Family("Qwen3-VL", fp8_cache=True),
    "qwen3_vl_moe": Family("Qwen3-VL MoE", fp8_cache=True, loads_unstacked=False, transposes=True),
    "gemma3": Family("Gemma 3 from 4B up", fp8_cache=True),
    "gemma4": Family("Gemma 4", loads_unstacked=False),
    "mistral3": Family("Mistral Small 3.1 and 3.2", fp8_cache=True),
    "llama4": Family("Llama 4", fp8_cache=True),
    "idefics3": Family("Idefics3, SmolVLM", fp8_cache=True),
}
OWN_FORMAT_FAMILIES = ("deepseek_v4", "deepseek_v41")  # kiln.core.checkpoint.deepseek reads these


def check_has_nodes(model_type: str, wanted: str, cure: str) -> None:
    if not FAMILIES.get(model_type, Family()).has_nodes:
        raise InputError(
            f"{wanted} rest on how vllm-gaudi names and shards a family's layers, which has not been checked for "
            f"{model_type}. {cure}"
        )
