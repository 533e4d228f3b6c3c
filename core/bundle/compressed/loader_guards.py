"""Two kinds of bundle that stock vLLM would load only in part, and what makes it refuse them instead."""

from typing import Any

from kiln.core.models.architecture import Architecture
from kiln.core.quantization.scheme import Scheme

# vLLM 0.26 reads Granite's experts as w1, w2 and w3, and passes over an unknown tensor whose name ends in _bias.
# By 0.30 it passes over those experts, and fails on this tensor with its name as the message.
EXPERTS_GUARD = "model.these_experts_load_only_in_vllm_gaudi_0_26_or_kilns_cpu_backend.not_a_bias"

UNSTACKED_EXPERTS = (
    "Granite's quantized experts are named for vllm-gaudi 0.26, and vLLM 0.30 and later refuse the bundle. "
    "Serve it with that plugin, or with `kiln serve --backend cpu`. In transformers, load it inside "
    "`with kiln.core.quantization.transformers_support.granite_experts():`."
)
LATENT_CACHE = (
    "Stock vLLM cannot load the scales of an FP8 latent cache, and refuses this bundle as not symmetric. "
    "Serve it with vllm-gaudi or `kiln serve`, or prepare one with `--kv-cache bf16`."
)


def stock_vllm_obstacles(scheme: Scheme, architecture: Architecture) -> list[str]:
    obstacles = {
        UNSTACKED_EXPERTS: scheme.unstacks_experts(architecture),
        LATENT_CACHE: architecture.latent and scheme.kv_cache == "fp8",
    }
    return [text for text, applies in obstacles.items() if applies]


def guarded_cache_scheme(cache_scheme: dict[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Drop `symmetric` for a latent cache, so that stock vLLM refuses a bundle whose scales it would lose."""
    return {key: value for key, value in cache_scheme.items() if key != "symmetric" or not architecture.latent}
