"""Random two-layer checkpoints of each family, with a byte-level tokenizer, saved as transformers saves them."""

from copy import deepcopy

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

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
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": QWEN_EXPERTS | {"head_dim": 16},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "attention_multiplier": 0.125},
    "deepseek_v2": LATENT
    | {"q_lora_rank": None, "n_shared_experts": 2, "topk_method": "group_limited_greedy"}
    | GROUPED,
    "deepseek_v3": LATENT | {"q_lora_rank": 48, "rope_parameters": YARN} | GROUPED,
}
# Dense, with a sliding window, with plain experts, with stacked experts, and with latent attention.
TYPICAL = ("llama", "gemma2", "qwen2_moe", "granitemoe", "deepseek_v3")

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


def family_cases(*arguments):
    """A case for `parametrize` from each family, followed by `arguments`. All but the typical ones are extended."""
    return [
        pytest.param(family, *arguments, marks=() if family in TYPICAL else pytest.mark.extended) for family in FAMILIES
    ]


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


def save_tiny_model(folder, family="llama", seed=0, dtype=torch.bfloat16, max_shard_size="1GB", **overrides):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(family, **deepcopy(SHAPE | FAMILIES.get(family, {}) | overrides))
    model = AutoModelForCausalLM.from_config(config).to(dtype)
    for name, bias in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # it starts as zeros, which would hide its loss
            bias.normal_(std=0.2)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder
