"""vLLM's attention backend over the native paged attention."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from kiln.kernels.attention import PAGE, AttentionSettings, Batch, Rounding, paged_attention
from kiln.serving.cpu.scales import fp8_limit, rounds_sums

FP8_CACHES = ("fp8", "fp8_e4m3")
BF16_CACHES = ("auto", "bfloat16")


class KilnAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*BF16_CACHES, *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["KilnAttention"]:
        return KilnAttention

    @staticmethod
    def get_builder_cls() -> type["BatchBuilder"]:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any) -> Batch:
        """The step's batch, as views of the runner's buffers and never copies: a recorded step reads them again."""
        step = common_attn_metadata
        return Batch(step.slot_mapping, step.block_table_tensor, step.query_start_loc, step.seq_lens)


class KilnAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None or attn_type != AttentionType.DECODER or kv_sharing_target_layer_name:
            raise ValueError("Kiln's CPU backend has causal attention only, without ALiBi or shared caches")
        if kv_cache_dtype not in KilnAttentionBackend.supported_kv_cache_dtypes:
            raise ValueError(f"Kiln's CPU backend keeps its KV cache in bfloat16 or fp8, not {kv_cache_dtype}")
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self._rounds_sums = kv_cache_dtype, rounds_sums()
        self.settings = AttentionSettings(scale, sliding_window, logits_soft_cap, sinks)

    def adopt_loaded_values(self, layer: Any) -> None:
        if self.settings.sinks is not None:
            self.settings = replace(self.settings, sinks=self.settings.sinks.detach().float())
        if self.kv_cache_dtype in FP8_CACHES:
            scales = (layer._q_scale_float, layer._k_scale_float, layer._v_scale_float)
            self.settings = replace(self.settings, rounding=Rounding(fp8_limit(), *scales, self._rounds_sums))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        paged_attention(output, query, key, value, kv_cache, attn_metadata, self.settings)
        return output
