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
    "qwen2_moe": {"norm_topk_prob": True},
    "qwen3_moe": {"norm_topk_prob": True},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
