"""DeepSeek V2 and V3's attention (MLA) over the native operator, in place of vLLM's own layer.

It takes vllm-gaudi's two routes, since they round differently. In decode the query goes into the latent space, attends
to the cache there, and the result comes back out. For a prompt, keys and values are built from the latent rows.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from kiln.kernels.attention import PAGE, AttentionSettings, Batch, Rounding, paged_attention
from kiln.kernels.fp8 import FP8
from kiln.kernels.latent import latent_attention
from kiln.kernels.linear import PackedWeight, Weight, linear, stacked_linear
from kiln.serving.cpu.attention import BF16_CACHES, FP8_CACHES
from kiln.serving.cpu.memory import pack_for_serving
from kiln.serving.cpu.paged_rows import PagedRows
from kiln.serving.cpu.scales import fp8_limit, loaded_scale, rounds_sums

SCALES = ("q_scale", "k_scale", "v_scale")


class LatentAttention(MultiHeadLatentAttentionWrapper):
    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: Any,
        cache_config: Any,
        quant_config: Any,
        prefix: str,
        **_: Any,
    ) -> None:
        nn.Module.__init__(self)  # the parent's would build vLLM's layer, which looks for GPU kernels
        if mla_modules.is_sparse:
            raise ValueError("Kiln's CPU backend does not have DeepSeek V3.2's sparse attention")
        if cache_config.cache_dtype not in (*BF16_CACHES, *FP8_CACHES):
            raise ValueError(
                f"Kiln's CPU backend keeps its KV cache in bfloat16 or fp8, not {cache_config.cache_dtype}"
            )
        self._parts, self._settings, self._rounds_sums = mla_modules, AttentionSettings(scale), rounds_sums()
        self._heads, self._query_rank, self._rank = num_heads, q_lora_rank, kv_lora_rank
        self._widths = {"plain": qk_nope_head_dim, "rotary": qk_rope_head_dim, "value": v_head_dim}
        is_declared = bool(getattr(quant_config, "kv_cache_scheme", None))
        # auto follows the checkpoint, as it does in vLLM's other attention layers.
        self._is_fp8 = is_declared if cache_config.cache_dtype == "auto" else cache_config.cache_dtype in FP8_CACHES
        dtype = torch.uint8 if self._is_fp8 else torch.bfloat16
        self.attn = PagedRows(f"{prefix}.attn", kv_lora_rank + qk_rope_head_dim, dtype, cache_config.block_size)
        # A checkpoint that declares scales must bring them. An FP8 cache that only a flag asks for has scales of 1.
        for name in SCALES:
            value = torch.ones(1, dtype=torch.float32)
            if is_declared:
                value = nn.Parameter(value if name == "q_scale" else value * torch.nan, requires_grad=False)
            setattr(self.attn, name, value)

    def adopt_loaded_values(self) -> None:
        """Derive the matrices into and out of the latent space, and read the cache's scales. Call after packing."""
        layer = self._parts.kv_b_proj
        packed: PackedWeight = (getattr(layer, "scheme", None) or layer.quant_method).packed
        unrounded = replace(packed, limit=None, input_scales=None)
        by_head = linear(torch.eye(self._rank, dtype=torch.bfloat16), unrounded).view(self._rank, self._heads, -1)
        keys, values = by_head.split([self._widths["plain"], self._widths["value"]], dim=2)
        self._into_latent = pack_for_serving(Weight(keys.transpose(0, 1).contiguous()))
        self._out_of_latent = pack_for_serving(Weight(values.permute(1, 2, 0).contiguous()))
        if self._is_fp8:
            q, k, v = (
                float(loaded_scale(getattr(self.attn, name), f"{self.attn.layer_name}.{name}")) for name in SCALES
            )
            rounding = Rounding(fp8_limit(), q, max(k, v), max(k, v), self._rounds_sums)
            self._settings = replace(self._settings, rounding=rounding)

    def forward(self, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None) -> Tensor:
        parts, cached = self._parts, self._rank + self._widths["rotary"]
        if self._query_rank:
            low_rank_query, compressed = parts.fused_qkv_a_proj(hidden_states)[0].split(
                [self._query_rank, cached], dim=1
            )
            q = parts.q_b_proj(parts.q_a_layernorm(low_rank_query))[0]
        else:
            q, compressed = parts.q_proj(hidden_states)[0], parts.kv_a_proj_with_mqa(hidden_states)[0]
        q = q.view(len(q), self._heads, -1)
        if llama_4_scaling is not None:
            q = (q * llama_4_scaling).to(q.dtype)
        q_plain, q_rotary = q.split([self._widths["plain"], self._widths["rotary"]], dim=2)
        q_rotary, k_rotary = parts.rotary_emb(positions, q_rotary, compressed[:, None, self._rank :])
        q_rotary = q_rotary.to(q.dtype)
        latent = torch.cat([parts.kv_a_layernorm(compressed[:, : self._rank]), k_rotary[:, 0].to(q.dtype)], dim=1)
        batch = get_forward_context().attn_metadata[self.attn.layer_name]
        if len(q) == len(batch.lengths):  # reads no value, so that the step can be recorded
            return parts.o_proj(self._decode(q_plain, q_rotary, latent, batch).flatten(1))[0]
        mixed = []
        for request, (start, stop) in enumerate(pairwise(batch.query_starts.tolist())):
            route, one = self._decode if stop - start == 1 else self._prefill, slice(request, request + 1)
            own = Batch(batch.slots[start:stop], batch.block_table[one], _int32(0, stop - start), batch.lengths[one])
            mixed.append(route(q_plain[start:stop], q_rotary[start:stop], latent[start:stop], own))
        return parts.o_proj(torch.cat(mixed).flatten(1))[0]

    def _decode(self, q_plain: Tensor, q_rotary: Tensor, latent: Tensor, batch: Batch) -> Tensor:
        q = torch.cat([stacked_linear(q_plain, self._into_latent), q_rotary], dim=2)
        mixed = latent_attention(q, latent, self.attn.kv_cache, batch, self._settings, self._rank)
        return stacked_linear(mixed, self._out_of_latent)

    def _prefill(self, q_plain: Tensor, q_rotary: Tensor, latent: Tensor, batch: Batch) -> Tensor:
        """One request's new tokens."""
        cache, rounding, plain = self.attn.kv_cache, self._settings.rounding, self._widths["plain"]
        latent_attention(latent[:, None], latent, cache, batch, replace(self._settings, window=1), 1)  # only stores
        earlier = int(batch.lengths) - len(latent)
        past = cache[batch.block_table[0, : -(-earlier // cache.shape[1])]].flatten(0, 1)[:earlier]
        if rounding:
            past = (past.view(FP8).float() * rounding.k_scale).bfloat16()
        rows = torch.cat([past, latent])
        built = self._parts.kv_b_proj(rows[:, : self._rank].contiguous())[0].view(len(rows), self._heads, -1)
        q = torch.cat([q_plain, q_rotary], dim=2)
        k = torch.cat([built[..., :plain], rows[:, None, self._rank :].expand(-1, self._heads, -1)], dim=2)
        v = built[..., plain:]
        if rounding:
            q, k, v = (rounding.rounded(x, scale).bfloat16() for x, scale in zip((q, k, v), rounding[1:4], strict=True))
        return _causal_attention(q, k, v, self._settings.softmax_scale)


def _causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """The last tokens' `q` over all of `k` and `v`, through a cache that lasts for this call."""
    (length, heads, size), earlier, value_size = k.shape, len(k) - len(q), v.shape[2]
    if value_size > size:
        q, k = (nn.functional.pad(x, (0, value_size - size)) for x in (q, k))
    v, out = nn.functional.pad(v, (0, k.shape[2] - value_size)), torch.empty_like(k)
    cache = k.new_empty(1, heads, -(-length // PAGE) * PAGE, 2 * k.shape[2])
    # The first step only stores the earlier tokens.
    for start, stop, queries, window in ((0, earlier, k[:earlier], 1), (earlier, length, q, None)):
        batch = Batch(torch.arange(start, stop), _int32(0)[None], _int32(0, stop - start), _int32(stop))
        settings = AttentionSettings(scale, window)
        paged_attention(out[start:stop], queries, k[start:stop], v[start:stop], cache, batch, settings)
    return out[earlier:, :, :value_size]


def _int32(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
