"""A config.json as vLLM reads it, in terms that transformers reads alike. Where that cannot be, it is refused."""

from typing import Any

from kiln.core.errors import InputError

# vLLM computes another model where one of these differs from the value here, and transformers does not.
# Key -> that value, and the families for which it is so; none stands for all.
UNMEASURED_KEYS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "is_causal": (True, ()),
    "use_bidirectional_attention": (False, ()),
    "dual_chunk_attention_config": (None, ()),
    "logit_scale": (1, ("llama", "mistral", "granite")),
    "partial_rotary_factor": (1, ("llama", "mistral")),
    "qk_norm": (True, ("qwen3",)),
    "layer_rope_theta": (None, ("granite",)),
    "attention_sinks": (False, ("granite",)),
    **dict.fromkeys(("llama_4_scaling", "ada_rms_norm_t_cond"), (False, ("mistral",))),
    **dict.fromkeys(("attention_bias", "qkv_bias", "mlp_bias", "bias"), (False, ("mistral",))),
}
# transformers renames a family that vLLM serves under its old name. model_type -> that and its architecture.
RENAMED = {"ministral": ("mistral", "MinistralForCausalLM", "MistralForCausalLM")}
# What transformers takes for granted, and so does not write, but vLLM's classes read from the language model's config.
ASSUMED: dict[str, dict[str, Any]] = {
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "minimax_m2": {"scoring_func": "sigmoid", "use_routing_bias": True},
    "hunyuan_v1_dense": {"use_qk_norm": True},
    "hunyuan_v1_moe": {"use_qk_norm": True, "use_mixed_mlp_moe": True, "num_shared_expert": 1},
}
ALIKE = {"LlamaForCausalLM", "LLaMAForCausalLM", "MistralForCausalLM"}  # one implementation in vLLM


def as_served(raw_config: dict[str, Any]) -> dict[str, Any]:
    config = dict(raw_config)
    if renamed := RENAMED.get(str(config.get("model_type"))):
        config["model_type"] = renamed[0]
        config |= {"architectures": [renamed[2]]} if config.get("architectures") == [renamed[1]] else {}
    family = config.get("model_type")
    text = config.get("text_config") or config
    for key, (usual, families) in UNMEASURED_KEYS.items():
        # Gemma 4's value for its images is one that transformers applies too.
        if (not families or text.get("model_type") in families) and text.get(key) not in (None, usual, "vision"):
            raise InputError(
                f"config.json sets {key}, which vLLM applies and transformers does not, so Kiln cannot measure this "
                "model as it is served. Remove the key if the model was not trained with it."
            )
    for key, value in ASSUMED.get(str(family), {}).items():
        config = config if key in config.get("text_config", config) else with_text_key(config, key, value)
    if family in ("llama", "granite") and config.get("bias"):
        config["attention_bias"] = True
    if lacks_some_biases(config):  # they become zeros
        config |= {"attention_bias": True, "qkv_bias": True}
    pad, vocabulary = config.get("pad_token_id"), config.get("vocab_size")
    if isinstance(pad, int) and isinstance(vocabulary, int) and pad >= vocabulary:  # vLLM never pads; torch would stop
        config["pad_token_id"] = None
    _check_rope(config)
    return config


def with_text_key(config: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Set a key of the language model, which a model with towers keeps under `text_config`."""
    if isinstance(text := config.get("text_config"), dict):
        return config | {"text_config": text | {key: value}}
    return config | {key: value}


def lacks_some_biases(config: dict[str, Any]) -> bool:
    """In vLLM, Llama's q, k and v may have biases and its output none, or the reverse. Not so in transformers."""
    has_output_bias = bool(config.get("attention_bias") or config.get("bias"))
    return config.get("model_type") == "llama" and bool(config.get("qkv_bias", has_output_bias)) != has_output_bias


def check_generates(config: dict[str, Any]) -> None:
    """vLLM goes by `architectures`, and transformers by `model_type`."""
    from transformers.models.auto import modeling_auto as auto

    classes = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    classes = classes | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if "vision_config" in config else classes
    expected, named = classes.get(config["model_type"]), config.get("architectures")
    if not (expected and isinstance(named, list) and named) or expected in named or {expected, str(named[0])} <= ALIKE:
        return
    if str(named[0]).endswith("ForCausalLM"):
        raise InputError(
            f"config.json has the architecture {named[0]}, by which vLLM chooses the model, but its model_type is "
            f'{config["model_type"]}. If it is that, set architectures to ["{expected}"].'
        )
    raise InputError(
        f"This is a {named[0]}: an embedding model, a classifier or a reward model, which writes no text. "
        f"Kiln can judge only models that do. If it is one after all, set architectures to {expected} in config.json."
    )


def _check_rope(config: dict[str, Any]) -> None:
    old, new = config.get("rope_scaling"), config.get("rope_parameters")
    if not (old and isinstance(old, dict) and isinstance(new, dict)):
        return
    kept = {"rope_theta": config.get("rope_theta"), "rope_type": old.get("type")} | old
    if lost := [key for key, value in new.items() if value not in (kept.get(key), "default")]:
        raise InputError(
            f"config.json has rope_scaling beside rope_parameters, whose {lost[0]} it hides from vLLM and "
            "transformers. "
            "Move its entries into rope_parameters, and remove rope_scaling."
        )
