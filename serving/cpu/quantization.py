"""Checkpoints in the compressed-tensors format, loaded as vllm-gaudi loads them.

vLLM still parses the config, and reads and shards the tensors. It would also requantize fused projections to one
scale, and take a missing cache scale for 1; here each part keeps its scale, and a missing one is an error.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
    CompressedTensorsKVCacheMethod,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsScheme
from vllm.model_executor.layers.quantization.utils import fp8_utils
from vllm.model_executor.parameter import BlockQuantScaleParameter, ChannelQuantScaleParameter, PerTensorScaleParameter

from kiln.core.checkpoint.int4_source import is_plain_int4
from kiln.kernels.linear import BLOCK, Weight, linear
from kiln.serving.cpu.experts import Bf16Experts, Fp8Experts
from kiln.serving.cpu.int4 import Int4Experts, Int4Linear
from kiln.serving.cpu.memory import pack_for_serving
from kiln.serving.cpu.scales import fp8_limit, loaded_scale

SCALE_PARAMETERS = {
    "tensor": PerTensorScaleParameter,
    "channel": ChannelQuantScaleParameter,
    "block": BlockQuantScaleParameter,
}


class GaudiCompressedTensors(CompressedTensorsConfig):
    def get_scheme(self, layer: nn.Module, layer_name: str | None = None) -> CompressedTensorsScheme | None:
        weights, inputs = self._arguments(layer, layer_name)
        if weights is None:
            return None
        return (
            Int4Linear(_group(weights)) if _is_int4(weights, inputs) else Fp8Linear(*_fp8(weights, inputs, layer_name))
        )

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, Attention):
            return CacheScales(self)
        if not isinstance(layer, RoutedExperts):
            return super().get_quant_method(layer, prefix)
        self._add_fused_moe_to_target_scheme_map()
        weights, inputs = self._arguments(layer, f"{prefix}.0.{layer.ckpt_down_proj_name}")
        if weights is None:
            return Bf16Experts(layer.moe_config)
        if _is_int4(weights, inputs):
            return Int4Experts(layer.moe_config, _group(weights))
        return Fp8Experts(layer.moe_config, *_fp8(weights, inputs, prefix))

    def _arguments(self, layer: nn.Module, name: str | None) -> tuple[Any, Any]:
        """Those of the weights and of the inputs. Both are None for a layer left in BF16."""
        scheme = self.get_scheme_dict(layer, name) or {}
        return scheme.get("weights"), scheme.get("input_activations")


def _is_int4(weights: Any, inputs: Any) -> bool:
    return is_plain_int4(weights.model_dump(mode="json"), inputs)


def _group(weights: Any) -> int | None:
    return int(weights.group_size) if weights.strategy == "group" else None


def _fp8(weights: Any, inputs: Any, name: str | None) -> tuple[Any, bool]:
    """How the weights are scaled, and whether the inputs' scale is static."""
    if (
        any((part.type, part.num_bits) != ("float", 8) for part in (weights, inputs) if part)
        or weights.strategy not in SCALE_PARAMETERS
        or weights.block_structure not in (None, [BLOCK, BLOCK])
    ):
        raise ValueError(
            "Kiln's CPU backend serves FP8 with tensor, row or 128 x 128 scales, and symmetric 4-bit weights without "
            f"g_idx. {name} is neither"
        )
    return weights, inputs is not None and not inputs.dynamic  # a Gaudi rounds inputs even for weight-only FP8


class Fp8Linear(CompressedTensorsScheme):
    def __init__(self, weights: Any, static_inputs: bool) -> None:
        self.weights, self.static_inputs = weights, static_inputs

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        depth, parts, block = input_size_per_partition, output_partition_sizes, self.weights.block_structure
        layer.logical_widths, layer.weight_block_size = parts, block
        if block:
            fp8_utils.validate_fp8_block_shape(layer, input_size, output_size, depth, parts, block)
        scale_type = SCALE_PARAMETERS[self.weights.strategy]
        layer.weight = fp8_utils.create_fp8_weight_parameter(sum(parts), depth, weight_loader)
        layer.weight_scale = fp8_utils.create_fp8_scale_parameter(scale_type, parts, depth, block, weight_loader)
        if self.static_inputs:
            layer.input_scale = fp8_utils.create_fp8_input_scale(parts, weight_loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        scale = loaded_scale(layer.weight_scale, f"{layer.prefix}.weight_scale")
        if self.weights.strategy == "tensor":
            scale = scale.repeat_interleave(torch.tensor(layer.logical_widths))[:, None]
        input_scale = (
            loaded_scale(layer.input_scale, f"{layer.prefix}.input_scale").max() if self.static_inputs else None
        )
        self.packed = pack_for_serving(Weight(layer.weight.data, scale, fp8_limit(), input_scale))
        del layer.weight

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.packed, bias)


class CacheScales(CompressedTensorsKVCacheMethod):
    def create_weights(self, layer: Any) -> None:
        super().create_weights(layer)
        if scheme := self.quant_config.kv_cache_scheme:
            if scheme["strategy"] != "tensor":
                raise ValueError("A Gaudi takes one scale per KV cache, and this checkpoint has one per head")
            layer.k_scale.data.fill_(torch.nan)
            layer.v_scale.data.fill_(torch.nan)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("k_scale", "v_scale"):
            loaded_scale(getattr(layer, name), f"{layer.layer_name}.{name}")
        super().process_weights_after_loading(layer)
