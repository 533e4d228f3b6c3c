"""A Python that has Intel's vllm-gaudi, which the project neither contains nor fetches."""

import os

import pytest

VARIABLE = "KILN_TEST_PLUGIN_PYTHON"
PLUGIN_PYTHON = os.environ.get(VARIABLE)
needs_plugin = pytest.mark.skipif(not PLUGIN_PYTHON, reason=f"{VARIABLE} names no Python that has vllm-gaudi")

# As published models have them. The tiny shapes have windows that are shorter than one of the plugin's blocks.
AS_PUBLISHED = {
    "mistral": {"sliding_window": 256},
    "gemma2": {"sliding_window": 512, "attn_logit_softcapping": 50.0},
    "gemma3_text": {"sliding_window": 512},
    **{family: {"sliding_window": 512} for family in ("gemma3", "gemma4")},
    "gpt_oss": {"sliding_window": 128, "hidden_size": 512, "initializer_range": 0.03},  # it cuts a prompt at that
    **{family: {"attention_chunk_size": 256} for family in ("llama4", "llama4_text")},
    "qwen2_moe": {"norm_topk_prob": True},
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
# What vllm-gaudi 0.26.0 does with the families for which no release passes on it.
NOT_ON_THE_PLUGIN = {
    **dict.fromkeys(("olmo2", "smollm3"), "It fails while decoding."),
    **dict.fromkeys(("llama4", "llama4_text"), "It computes the experts wrongly."),
    "minimax_m2": "It fails while loading.",
    "nemotron_h": "It refuses the experts.",
}
