"""vLLM's attention backend over the native paged attention."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_layout import KVCacheLayout

from kiln.kernels.attention import PAGE, AttentionSettings, Batch, Rounding, cached, paged_attention
from kiln.kernels.fp8 import FP8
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
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True


class ImageBatch(Batch):
    # By request, the first and last position of each image whose tokens see each other. Gemma 4 clears it by name.
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)

    def build(self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, *_: Any, **__: Any) -> Batch:
        """The step's batch, as views of the runner's buffers and never copies: a recorded step reads them again."""
        step = common_attn_metadata
        batch = ImageBatch(step.slot_mapping, step.block_table_tensor, step.query_start_loc, step.seq_lens)
        batch.mm_prefix_range = step.mm_req_doc_ranges
        return batch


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
        if alibi_slopes is not None or attn_type != AttentionType.DECODER:
            raise ValueError("Kiln's CPU backend has causal attention only, without ALiBi")
        if kv_cache_dtype not in KilnAttentionBackend.supported_kv_cache_dtypes:
            raise ValueError(f"Kiln's CPU backend keeps its KV cache in bfloat16 or fp8, not {kv_cache_dtype}")
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self._rounds_sums = kv_cache_dtype, rounds_sums()
        self._source = kv_sharing_target_layer_name
        self._layers = get_current_vllm_config().compilation_config.static_forward_context
        self.is_shared, self.newest = False, (torch.empty(0), torch.empty(0))  # keys and values, for a later layer
        self.settings = AttentionSettings(scale, sliding_window, logits_soft_cap, sinks)

    def adopt_loaded_values(self, layer: Any) -> None:
        if self._source:
            self._owner = self._layers[self._source].impl
            self._owner.is_shared = True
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
        attn_metadata: ImageBatch,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if self._source:  # storing them again changes nothing
            key, value = self._owner.newest
        elif self.is_shared:
            self.newest = key, value
        batch = attn_metadata
        paged_attention(output, query, key, value, kv_cache, batch, self.settings)
        for request, images in (batch.mm_prefix_range or {}).items():
            start, stop = batch.query_starts[request : request + 2].tolist()
            first = int(batch.lengths[request]) - (stop - start)  # the position of the request's first new token
            for low, high in (image for image in images if first <= image[0] and image[1] < first + stop - start):
                rows = slice(start + low - first, start + high + 1 - first)
                output[rows] = self._within_an_image(query[rows], kv_cache, batch.block_table[request], high + 1)
        return output

    def _within_an_image(self, query: Tensor, kv_cache: Tensor, blocks: Tensor, end: int) -> Tensor:
        """Its tokens see all of it, and what their window reaches before it."""
        keys, values = cached(kv_cache, blocks, end)
        if rounding := self.settings.rounding:
            scales = rounding.k_scale, rounding.v_scale
            keys, values = (part.view(FP8).float() * scale for part, scale in zip((keys, values), scales, strict=True))
        places = torch.arange(end)
        seen = (places[-len(query) :, None] - places < (self.settings.window or end)) | (places >= end - len(query))
        keys, values = (torch.where(seen.any(0)[:, None, None], part, 0) for part in (keys, values))  # freed blocks
        q, k, v = (part.float().transpose(0, 1) for part in (query, keys, values))
        return scaled_dot_product_attention(q, k, v, seen, scale=self.scale, enable_gqa=True).transpose(0, 1)
