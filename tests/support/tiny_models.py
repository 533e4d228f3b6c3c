"""Random two-layer checkpoints of each family, with a byte-level tokenizer, saved as transformers saves them."""

import re
from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedTokenizerFast

from kiln.core.models import families
from kiln.core.models.blueprint import auto_class
from kiln.core.models.given import read_given
from support.edits import editing_json, editing_tensors
from support.tiny_towers import TOWERS, save_processor, with_image_tokens

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SHAPE = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
WINDOWED = {"head_dim": 16, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
DELTA_RULE = {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
LLAMA_4 = {
    **{"head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 96, "interleave_moe_layer_step": 2},
    **{"no_rope_layers": [1, 0], "attention_chunk_size": 32},
}


def sectioned(*sections, **others):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(sections), "mrope_interleaved": True}
    return {"rope_parameters": rope | others}


FAMILIES = {
    "llama": {},
    "mistral": {"head_dim": 16, "sliding_window": 24},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gemma": {"head_dim": 16},
    "gemma2": WINDOWED | {"query_pre_attn_scalar": 16, "attn_logit_softcapping": 2.0},
    "gemma3_text": WINDOWED | {"query_pre_attn_scalar": 16},
    "phi3": {"original_max_position_embeddings": 2048},
    "granite": {"attention_multiplier": 0.125, "embedding_multiplier": 2.0, "residual_multiplier": 0.5},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": SHARED_EXPERT,
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 16},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "attention_multiplier": 0.125},
    "deepseek_v2": LATENT
    | {"q_lora_rank": None, "n_shared_experts": 2, "topk_method": "group_limited_greedy"}
    | GROUPED,
    "deepseek_v3": LATENT | {"q_lora_rank": 48, "rope_parameters": YARN} | GROUPED,
    "olmo2": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "nemotron": {"head_dim": 16},
    "gpt_bigcode": {"n_inner": 128, "num_key_value_heads": 1},
    "hunyuan_v1_dense": {"head_dim": 16, "use_qk_norm": True},
    "hunyuan_v1_moe": {"head_dim": 16, "use_qk_norm": True, "num_experts": 4, "moe_topk": 2}
    | {"use_mixed_mlp_moe": True, "num_shared_expert": 1, "moe_intermediate_size": 128},
    "glm4_moe": {"head_dim": 16, "first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2}
    | {"moe_intermediate_size": 32, "use_qk_norm": True},
    "minimax_m2": {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"scoring_func": "sigmoid", "use_routing_bias": True},
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "llama4_text": LLAMA_4,
    "qwen3_next": DELTA_RULE | SHARED_EXPERT,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 64}
    | {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32, "attention_multiplier": 0.125}
    | {"position_embedding_type": "nope"},
    "nemotron_h": {"hybrid_override_pattern": "M*-E", "num_hidden_layers": 4, "head_dim": 16, "n_routed_experts": 4}
    | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32}
    | {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64},
    "qwen3_5": DELTA_RULE | sectioned(2, 1, 1, partial_rotary_factor=0.25),
    "qwen3_5_moe": DELTA_RULE | SHARED_EXPERT | sectioned(2, 1, 1, partial_rotary_factor=0.25),
    "qwen2_5_vl": sectioned(4, 2, 2, mrope_interleaved=False),
    "qwen3_vl": {"head_dim": 16} | sectioned(4, 2, 2),
    "qwen3_vl_moe": {"head_dim": 16, "norm_topk_prob": True}
    | QWEN_EXPERTS
    | {"moe_intermediate_size": 48}
    | sectioned(4, 2, 2),
    "gemma3": WINDOWED | {"query_pre_attn_scalar": 16},
    "gemma4": WINDOWED
    | {"num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "global_head_dim": 32, "pad_token_id": 0}
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 32}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "mistral3": {"model_type": "mistral", "head_dim": 16, "sliding_window": None},
    "llama4": LLAMA_4,
    "idefics3": {"model_type": "llama"},
}
# Dense, with a sliding window, with plain experts, with stacked experts, and with latent attention.
TYPICAL = ("llama", "gemma2", "qwen2_moe", "granitemoe", "deepseek_v3")
WITH_NODES = tuple(name for name, family in families.FAMILIES.items() if family.has_nodes)

LONG_ROPE = {
    "original_max_position_embeddings": 256,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "original_max_position_embeddings": 256,
        "short_factor": [1.0] * 8,
        "long_factor": [8.0] * 8,
    },
}
LLAMA_405B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 16384,
    "intermediate_size": 53248,
    "num_hidden_layers": 126,
    "num_attention_heads": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def family_cases(*arguments, among=WITH_NODES, quick=TYPICAL):
    """A case for `parametrize` from each family, followed by `arguments`. All but the `quick` ones are extended."""
    return [pytest.param(family, *arguments, marks=() if family in quick else pytest.mark.extended) for family in among]


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token per byte. Like Llama's, it adds a BOS, and so does its chat template."""
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def save_tiny_model(
    folder, family="llama", seed=0, dtype=torch.bfloat16, max_shard_size="1GB", as_published=True, **overrides
):
    torch.manual_seed(seed)
    text, tokenizer = deepcopy(SHAPE | FAMILIES.get(family, {}) | overrides), tiny_tokenizer()
    config = AutoConfig.for_model(family, **(with_image_tokens(family, text, tokenizer) if family in TOWERS else text))
    model = auto_class(config).from_config(config).to(dtype)
    for name, tensor in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "_proj_bias")):  # they start as zeros, which would hide their loss
            tensor.normal_(std=0.2)
        if family == "gemma4" and name.endswith("q_norm.weight"):  # it does not scale its scores, and learns this
            tensor.fill_(0.25)
        if family == "gemma4" and "embed_tokens" in name:  # its padding, which starts as zeros, is our BOS too
            tensor[0].normal_(std=0.08)
    is_stacked = as_published and family == "qwen3_5_moe"
    model.save_pretrained(folder, max_shard_size=max_shard_size, save_original_format=not is_stacked)
    tokenizer.save_pretrained(folder)
    if family in TOWERS:
        save_processor(family, tokenizer, folder)
        if as_published:
            _spell_as_published(family, folder)
        if as_published and (given := read_given(folder)).needs == "weights":
            tensors = {name: given.tensors.read(name).clone() for name in given.tensors.info}
            save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _spell_as_published(family, folder):
    """Newer releases of transformers save these two in ways that older ones, such as the plugin's, cannot read."""
    with editing_json(folder / "config.json") as config:
        if family == "gemma4":
            del config["text_config"]["per_layer_config"]
            config["text_config"]["global_head_dim"] = FAMILIES[family]["global_head_dim"]
            config["vision_config"]["rope_parameters"]["rope_type"] = "default"
            with editing_tensors(folder) as tensors:  # layers that share a cache keep weights that they never use
                unused = [name for name in tensors if re.search(r"language_model.layers.[01].self_attn.[kv]_", name)]
                tensors |= {name.replace(".0.", ".2.").replace(".1.", ".3."): tensors[name].clone() for name in unused}
        if family == "mistral3":
            config["vision_config"]["rope_theta"] = config["vision_config"].pop("rope_parameters")["rope_theta"]


def whole_model(folder):
    """transformers' own, in float32."""
    build = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained
    return build(folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager").eval()
