"""vLLM's expert layers, BF16 and FP8, over the native grouped operator."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w8a8_fp8 import (  # noqa: E501
    CompressedTensorsW8A8Fp8MoEMethod,
)

from kiln.kernels.experts import mix_experts, one_expert
from kiln.kernels.linear import Weight, linear
from kiln.kernels.rowwise import ACTIVATIONS
from kiln.serving.cpu.memory import pack_for_serving
from kiln.serving.cpu.scales import fp8_limit, loaded_scale


def _clamped_swiglu(first: Tensor) -> Tensor:
    """gpt-oss's, in which gate and up alternate."""
    gate, up = first[:, ::2].clamp(max=7), first[:, 1::2].clamp(-7, 7)
    return (up + 1) * gate * (1.702 * gate).sigmoid()


# The activations that the native operator lacks. These experts run one after another.
IN_TORCH = {"swigluoai": _clamped_swiglu, "relu2_no_mul": lambda first: first.relu().square()}


class NativeExperts:
    is_monolithic = False  # routing comes first, as an operator of its own
    topk_indices_dtype = torch.int32
    stack_names = ("w13_weight", "w2_weight")  # dropped once they are packed

    def stacks(self, layer: Any) -> tuple[Weight, Weight]:
        """Gate and up as [E, 2 * I, H], and down as [E, H, I]."""
        raise NotImplementedError

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's own kernels read one."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.activation, stacks = layer.activation.value, self.stacks(layer)
        self.biases = (layer.w13_bias.data, layer.w2_bias.data) if layer.moe_config.has_bias else None
        self.is_native = self.activation in ACTIVATIONS and not self.biases
        if self.is_native:
            self.gate_up, self.down = map(pack_for_serving, stacks)
        elif self.activation in IN_TORCH:
            experts = range(len(stacks[1].values))
            self.pairs = [[pack_for_serving(one_expert(stack, expert)) for stack in stacks] for expert in experts]
        else:
            raise ValueError(f"Kiln's CPU backend has no experts with the activation {self.activation}")
        self.local_ids = None if layer.expert_map is None else layer.expert_map.int()
        for name in self.stack_names:
            delattr(layer, name)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        if layer.apply_router_weight_on_input:  # vLLM allows that only with one expert for a token
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        if self.is_native:
            shares = topk_weights.float()
            return mix_experts(x, topk_ids, shares, self.gate_up, self.down, self.activation, self.local_ids)
        ids = topk_ids if self.local_ids is None else self.local_ids[topk_ids]
        output = torch.zeros(x.shape, dtype=torch.float32)
        for expert in ids[ids >= 0].unique().tolist():
            (tokens, choices), (first, down) = torch.where(ids == expert), self.pairs[expert]
            biases = [bias[expert] for bias in self.biases] if self.biases else [None, None]
            inner = IN_TORCH[self.activation](linear(x[tokens], first, biases[0]))
            output.index_add_(0, tokens, linear(inner, down, biases[1]) * topk_weights[tokens, choices, None].float())
        return output.to(x.dtype)


class Bf16Experts(NativeExperts, UnquantizedFusedMoEMethod):
    def stacks(self, layer: Any) -> tuple[Weight, Weight]:
        return Weight(layer.w13_weight.data), Weight(layer.w2_weight.data)


class Fp8Experts(NativeExperts, CompressedTensorsW8A8Fp8MoEMethod):
    def __init__(self, moe: Any, weights: Any, static_inputs: bool) -> None:
        FusedMoEMethodBase.__init__(self, moe)  # the parent's would look for a GPU kernel
        self.weight_quant, self.static_input_scales = weights, static_inputs
        self.weight_block_size = weights.block_structure
        self.block_quant = self.weight_block_size is not None

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        super().create_weights(layer, *arguments, **options)
        for name, parameter in layer.named_parameters(recurse=False):
            if name.endswith("_scale"):
                parameter.data.fill_(torch.nan)

    def stacks(self, layer: Any) -> tuple[Weight, Weight]:
        def scale(name: str) -> Tensor:
            return loaded_scale(getattr(layer, name), f"{layer.layer_name}.{name}")

        gate_up_scale, down_scale = scale("w13_weight_scale"), scale("w2_weight_scale")
        if self.weight_quant.strategy == "tensor":  # [E, 2] and [E]; [E, 1] without a gate
            rows = layer.w13_weight.shape[1] // gate_up_scale.shape[1]
            gate_up_scale = gate_up_scale.repeat_interleave(rows, dim=1)[..., None]
            down_scale = down_scale[:, None, None]
        gate_up_input = down_input = None
        if self.static_input_scales:
            down_input = scale("w2_input_scale")
            gate_up_input = scale("w13_input_scale").max().expand_as(down_input)  # a Gaudi rounds each token once
        return (
            Weight(layer.w13_weight.data, gate_up_scale, fp8_limit(), gate_up_input),
            Weight(layer.w2_weight.data, down_scale, fp8_limit(), down_input),
        )
