"""A cache of plain rows that vLLM pages, shares between requests and frees, as it does keys and values."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheGroup, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from kiln.serving.cpu.attention import KilnAttentionBackend


class RowsBackend(KilnAttentionBackend):
    """Tells vLLM how `PagedRows` are laid out, and builds their batches. It computes no attention."""

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(1)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.BLHNC,)  # in which caches of different widths can share a block


class PagedRows(nn.Module, AttentionLayerBase):
    def __init__(
        self,
        name: str,
        width: int,
        dtype: torch.dtype,
        page_tokens: int,
        tokens_per_row: int = 1,
        window: int | None = None,
    ) -> None:
        """With a `window`, pages that lie wholly before the last so many tokens are given back."""
        super().__init__()
        self.layer_name, self._window, self.kv_cache = name, window, torch.tensor([])
        self._spec = MLAAttentionSpec(
            block_size=page_tokens,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=width,
            dtype=dtype,
            tokens_per_state=tokens_per_row,
        )
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        self.kv_cache = kv_cache.squeeze(1)  # [blocks, rows per block, width]

    def get_attn_backend(self) -> type[RowsBackend]:
        return RowsBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        if self._window:
            return SlidingWindowManager.layer_config(self._spec, sliding_window=self._window)
        return FullAttentionManager.layer_config(self._spec)


def group_rows(layer_configs: dict[str, Any]) -> list[KVCacheGroup]:
    """Which caches share a block table. vLLM's own rule loses some when their widths come in unequal numbers.

    Every block is as large as the largest group. So the caches without a window are one group, and the others fill
    groups of about that size.
    """
    recent = {name: config for name, config in layer_configs.items() if config.manager_cls is SlidingWindowManager}
    lasting = {name: config for name, config in layer_configs.items() if name not in recent}

    def size(group: dict[str, Any]) -> int:
        return sum(config.spec.page_size_bytes for config in group.values())

    block = max(size(lasting), *(config.spec.page_size_bytes for config in recent.values()))
    groups: list[dict[str, Any]] = []
    for name, config in sorted(recent.items(), key=lambda item: -item[1].spec.page_size_bytes):
        roomy = next((group for group in groups if size(group) + config.spec.page_size_bytes <= block), None)
        if roomy is None:
            groups.append(roomy := {})
        roomy[name] = config
    return [KVCacheGroup.from_layers(group) for group in (lasting, *groups) if group]
