"""Points the layers of a loaded model at the native operators. Those without one keep vLLM's torch code."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod, VocabParallelEmbedding

from kiln.kernels import rowwise
from kiln.kernels.linear import PackedWeight, Weight, linear
from kiln.kernels.routing import Routing, route
from kiln.kernels.split_product import SplitProduct
from kiln.serving.cpu.latent_attention import LatentAttention
from kiln.serving.cpu.memory import pack_for_serving
from kiln.serving.cpu.recurrent import install_delta_rule, install_mamba
from kiln.serving.cpu.settings import SPLIT_ROUTER_VARIABLE, switched_on

logger = init_logger("vllm.kiln")


def install_operators(model: nn.Module) -> None:
    modules = list(model.modules())
    _pack_bf16_weights(modules)
    for module in modules:
        for kind, install in _INSTALLERS.items():
            if isinstance(module, kind):
                install(module)


class _PackedBf16:
    """Stands in for the quantization method of a linear, an embedding or the head."""

    def __init__(self, packed: PackedWeight) -> None:
        self.packed = packed

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.packed, bias, getattr(layer, "out_dtype", None))  # a router may ask for float32

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return self.packed.rows(ids)


def _pack_bf16_weights(modules: list[Any]) -> None:
    layers = [
        layer
        for layer in modules
        if isinstance(layer, LinearBase | VocabParallelEmbedding)
        and isinstance(layer.quant_method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)
        and layer.weight.dtype == torch.bfloat16
        and layer.weight.ndim == 2  # vLLM holds a convolution's filters in a linear
    ]
    sharing = defaultdict(list)  # a tied head and its embedding
    for layer in layers:
        sharing[layer.weight.data_ptr()].append(layer)
    for group in sharing.values():
        method = _PackedBf16(pack_for_serving(Weight(group[0].weight.data)))
        for layer in group:
            layer.quant_method = method
            # Some models read the dtype. One that read the values would now fail, instead of computing with panels.
            layer.weight.data = layer.weight.new_empty(0)
            if type(layer) is VocabParallelEmbedding and layer.tp_size == 1:
                layer.forward = method.packed.rows  # takes the ids as they are, with no call into torch


def _norm(layer: Any) -> None:
    if getattr(layer, "variance_size_override", None) or layer.weight.dtype != torch.bfloat16:
        return
    settings = (layer.weight.data, layer.variance_epsilon, float(isinstance(layer, GemmaRMSNorm)))

    def forward(x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        return rowwise.rms_norm(x, *settings) if residual is None else rowwise.add_rms_norm(x, residual, *settings)

    layer._forward_method = forward


def _rotary(layer: Any) -> None:
    if not layer.is_neox_style or type(layer).forward_native is not RotaryEmbedding.forward_native:
        return

    def forward(positions: Tensor, query: Tensor, key: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        for x in (query, key):
            if x is not None:
                rowwise.rotate_(x.view(positions.shape[0], -1, layer.head_size), positions, layer.cos_sin_cache)
        return query, key

    layer._forward_method = forward


def _silu(layer: Any) -> None:
    layer._forward_method = lambda x: rowwise.gated_activation(x, "silu")


def _gelu(layer: Any) -> None:
    layer._forward_method = lambda x: rowwise.gated_activation(
        x, "gelu_tanh" if layer.approximate == "tanh" else "gelu"
    )


def _router_product(layer: Any) -> None:
    if layer.weight.dtype == torch.float32 and layer.bias is None and switched_on(SPLIT_ROUTER_VARIABLE, default=False):
        logger.info_once("Float32 routers use the split product")
        product = SplitProduct(layer.weight.data)
        layer.forward = lambda x: layer._return(product(x))


def _sparse_block(layer: Any) -> None:
    # vLLM hides the block inside one torch operator, where a recording would not see its steps.
    layer._forward_entry = moe_runner._moe_forward_shared if layer.shared_experts else moe_runner._moe_forward
    if routing := _describe_routing(layer.router):
        layer.router._compute_routing = lambda hidden_states, logits, *_, **__: route(logits, routing)


def _describe_routing(router: Any) -> Routing | None:
    """A router's settings for the native operator. None if it does more than that can."""
    if isinstance(router, FusedTopKRouter):
        return Routing(router.top_k, router.scoring_func, router.renormalize)
    if not isinstance(router, GroupedTopKRouter | FusedTopKBiasRouter) or router.scoring_func not in (
        "softmax",
        "sigmoid",
    ):
        return None
    bias = router.e_score_correction_bias
    return Routing(
        router.top_k,
        router.scoring_func,
        router.renormalize,
        None if bias is None else bias.data.float(),
        getattr(router, "num_expert_group", 1),
        getattr(router, "topk_group", 1),
        router.routed_scaling_factor,
    )


_INSTALLERS: dict[Any, Callable[[Any], None]] = {
    Attention: lambda layer: layer.impl.adopt_loaded_values(layer),
    LatentAttention: LatentAttention.adopt_loaded_values,
    RMSNorm | GemmaRMSNorm: _norm,
    RotaryEmbedding: _rotary,
    SiluAndMul: _silu,
    GeluAndMul: _gelu,
    GateLinear: _router_product,
    moe_runner.MoERunner: _sparse_block,
    MambaMixer2: install_mamba,
    QwenGatedDeltaNetAttention: install_delta_rule,
}
