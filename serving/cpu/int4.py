"""Symmetric 4-bit weights in compressed-tensors' format. They stay packed, and the kernel widens them as it goes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import CompressedTensorsScheme
from vllm.model_executor.parameter import (
    BasevLLMParameter,
    ChannelQuantScaleParameter,
    GroupQuantScaleParameter,
    PackedvLLMParameter,
)
from vllm.model_executor.utils import set_weight_attrs

from kiln.kernels.int4 import PER_WORD
from kiln.kernels.linear import Weight, linear
from kiln.serving.cpu.experts import NativeExperts
from kiln.serving.cpu.memory import pack_for_serving


def _unloaded_scales(*shape: int, depth: int, group: int | None) -> Tensor:
    """NaN, so that packing refuses one that the checkpoint lacks. Without a group, a row has one."""
    if depth % (group or PER_WORD):
        raise ValueError(f"Groups of {group or PER_WORD} do not divide a rank's {depth} inputs. Use fewer ranks.")
    return torch.full((*shape, depth // (group or depth)), torch.nan, dtype=torch.bfloat16)


class Int4Linear(CompressedTensorsScheme):
    def __init__(self, group: int | None) -> None:
        self.group = group

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        weight_loader: Callable[..., None],
        **_: Any,
    ) -> None:
        rows, depth = sum(output_partition_sizes), input_size_per_partition
        scales, by_row = _unloaded_scales(rows, depth=depth, group=self.group), {"output_dim": 0}
        words = torch.empty(rows, depth // PER_WORD, dtype=torch.int32)
        layer.weight_packed = PackedvLLMParameter(
            data=words, input_dim=1, packed_dim=1, packed_factor=PER_WORD, weight_loader=weight_loader, **by_row
        )
        if self.group:
            layer.weight_scale = GroupQuantScaleParameter(
                data=scales, input_dim=1, weight_loader=weight_loader, **by_row
            )
        else:
            layer.weight_scale = ChannelQuantScaleParameter(data=scales, weight_loader=weight_loader, **by_row)
        layer.weight_shape = BasevLLMParameter(data=torch.empty(2, dtype=torch.int64), weight_loader=weight_loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.packed = pack_for_serving(Weight(layer.weight_packed.data, layer.weight_scale.data))
        del layer.weight_packed, layer.weight_scale

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.packed, bias)


class Int4Experts(NativeExperts, FusedMoEMethodBase):
    stack_names = ("w13_weight_packed", "w2_weight_packed")

    def __init__(self, moe: Any, group: int | None) -> None:
        FusedMoEMethodBase.__init__(self, moe)
        self.group = group

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        width, attributes = (
            intermediate_size_per_partition,
            attributes | {"quant_method": "group" if self.group else "channel"},
        )
        first_rows = width * (2 if self.moe.is_act_and_mul else 1)
        for stack, rows, depth in (("w13", first_rows, hidden_size), ("w2", hidden_size, width)):
            tensors = {
                "scale": _unloaded_scales(num_experts, rows, depth=depth, group=self.group),
                "packed": torch.empty(num_experts, rows, depth // PER_WORD, dtype=torch.int32),
                "shape": torch.empty(num_experts, 2, dtype=torch.int64),
            }
            for leaf, tensor in tensors.items():
                layer.register_parameter(
                    f"{stack}_weight_{leaf}", parameter := nn.Parameter(tensor, requires_grad=False)
                )
                set_weight_attrs(parameter, attributes)

    def stacks(self, layer: Any) -> tuple[Weight, Weight]:
        return (
            Weight(layer.w13_weight_packed.data, layer.w13_weight_scale.data),
            Weight(layer.w2_weight_packed.data, layer.w2_weight_scale.data),
        )
