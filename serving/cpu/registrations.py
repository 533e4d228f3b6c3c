"""Everything the plugin changes in vLLM before a model is built. Runs once in every process of a server."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.models import registry
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

from kiln.serving.cpu.experts import Bf16Experts
from kiln.serving.cpu.latent_attention import LatentAttention
from kiln.serving.cpu.quantization import GaudiCompressedTensors

OWN_NETWORKS = ("DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM")
DEEPSEEK_CLASSES = {
    "DeepseekV2ForCausalLM": "kiln.serving.cpu.deepseek_v2:DeepseekV2ForCausalLM",
    "DeepseekV3ForCausalLM": "kiln.serving.cpu.deepseek_v2:DeepseekV2ForCausalLM",
    **dict.fromkeys(OWN_NETWORKS, "kiln.serving.cpu.deepseek.model:DeepseekV4ForCausalLM"),
}


class OwnNetworkConfig(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        model_config.model_arch_config.quantization_config = None  # the class reads its own weights, in any format


def _allow_experts_without_a_gate() -> None:
    """vLLM refuses them, as the last of its checks, on every platform but its own GPUs."""
    check = FusedMoEConfig.__post_init__

    def checked(config: Any) -> None:
        try:
            check(config)
        except NotImplementedError as error:
            if "is_act_and_mul" not in str(error):
                raise

    FusedMoEConfig.__post_init__ = checked


def register_all() -> None:
    register_quantization_config("compressed-tensors")(GaudiCompressedTensors)
    UnquantizedFusedMoEMethod.register_oot(Bf16Experts)
    # vLLM now runs Llama through transformers. Its own class is the one on a Gaudi, and fuses more.
    registry.ModelRegistry.register_model("LlamaForCausalLM", "vllm.model_executor.models.llama:LlamaForCausalLM")
    registry.ModelRegistry.register_model("GraniteMoeForCausalLM", "kiln.serving.cpu.granite_moe:GraniteMoeForCausalLM")
    _allow_experts_without_a_gate()
    MultiHeadLatentAttentionWrapper.register_oot(LatentAttention)
    for architecture, path in DEEPSEEK_CLASSES.items():
        registry.ModelRegistry.register_model(architecture, path)
    MODELS_CONFIG_MAP.update(dict.fromkeys(OWN_NETWORKS, OwnNetworkConfig))
    # A new model class is inspected in a subprocess, lest it initialise CUDA. That imports all of vLLM once more.
    registry._run_in_subprocess = lambda inspect: inspect()
    torch.accelerator.empty_host_cache = lambda: None  # called at shutdown, and raises without an accelerator
