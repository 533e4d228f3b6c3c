"""V4's attention: one vector is every head's key and value, over a window of tokens and summaries of those before."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from kiln.kernels.attention import AttentionSettings
from kiln.kernels.fp8 import LIMITS, reference_to_fp8
from kiln.kernels.latent import Pooled, latent_attention
from kiln.serving.cpu.deepseek.indexer import Indexer
from kiln.serving.cpu.deepseek.pooling import Pooler
from kiln.serving.cpu.deepseek.rotary import Rotary
from kiln.serving.cpu.deepseek.state import Rows, Step
from kiln.serving.cpu.deepseek.weights import Weights, unit_rms

CACHE_LIMIT = LIMITS["gaudi3"]  # the fork codes its caches by hand, in the model's own range


class Attention:
    def __init__(self, weights: Weights, layer: int, earlier: Mapping[int, "Attention"]) -> None:
        config, prefix = weights.config, f"layers.{layer}.attn"
        self._config, self._layer, self._role = config, layer, config.roles[layer]
        self._rounds_cache, self._groups = bool(weights.limit), config.o_groups // weights.place.tp
        self._rotary = Rotary(config, config.pooled_rope if self._role.ratio else config.window_rope)
        self._q_down, self._q_up, self._kv, self._out = (
            weights.matrix(f"{prefix}.{name}") for name in ("wq_a", "wq_b", "wkv", "wo_b")
        )
        self._q_norm, self._kv_norm = weights.norm(f"{prefix}.q_norm"), weights.norm(f"{prefix}.kv_norm")
        self._by_group = weights.matrix(f"{prefix}.wo_a", self._groups)
        self._settings = AttentionSettings(
            config.head_dim**-0.5, config.sliding_window, sinks=weights.float32(f"{prefix}.attn_sink")
        )

        self._window = Rows(f"{prefix}.window", config.head_dim, weights.dtype)
        self.state = [self._window]
        source = earlier.get(self._role.pool_source) if self._role.pool_source is not None else None
        self.summaries: Rows | None = source.summaries if source else None
        self.indexer: Indexer | None = None
        self._pooler = None
        if self._role.pool_source == layer:
            self._pooler = Pooler(weights, f"{prefix}.compressor", self._role.ratio, config.head_dim)
            self.summaries = Rows(
                f"{prefix}.summaries", config.head_dim, weights.dtype, self._role.ratio, is_recent=False
            )
            self.state += [self.summaries, *self._pooler.state]
        if self._role.index_source == layer:
            self.indexer = Indexer(
                weights, layer, self._rotary, source.indexer.keys if source and source.indexer else None
            )
            self.state += self.indexer.state

    def __call__(self, x: Tensor, step: Step) -> Tensor:
        """This rank's part of the output."""
        width, low_rank_query = self._config.head_dim, self._q_norm(self._q_down(x))
        q = self._q_up(low_rank_query).unflatten(1, (-1, width))
        if not self._config.is_v41:
            q = unit_rms(q, self._config.rms_norm_eps).to(x.dtype)
        q, latent = self._rotary(q, step.positions), self._as_cached(self._kv_norm(self._kv(x)), step.positions)
        pooled = self._pooled(x, low_rank_query, step)
        mixed = latent_attention(
            q, latent, self._window.pages, step.batches[self._window.name], self._settings, width, pooled
        )
        # The values carried their keys' rotation. Turning back leaves only each one's distance from this token.
        mixed = self._rotary(mixed, -step.positions)
        return self._out(self._by_group(mixed.view(len(x), self._groups, -1)).flatten(1))

    def _pooled(self, x: Tensor, low_rank_query: Tensor, step: Step) -> Pooled | None:
        if self.summaries is None:
            return None
        if self._pooler:
            new = self._pooler(x, step)
            self.summaries.write(step, new.requests, new.rows, self._as_cached(new.values, new.positions))
            if self.indexer:
                self.indexer.store_keys(x, new, step)
        if self.indexer:
            step.chosen[self._layer] = self.indexer.choose(x, low_rank_query, step)
        if self._role.index_source is not None:
            chosen = step.chosen[self._role.index_source]
        else:
            ready = (step.positions[:, None] + 1) // self._role.ratio
            rows = torch.arange(int(ready.max()))
            chosen = torch.where(rows < ready, rows, -1).int()
        return Pooled(self.summaries.pages, step.batches[self.summaries.name].block_table, chosen)

    def _as_cached(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Rotated, and rounded as the model's FP8 cache would hold it. V4's leaves the rotary part in BF16."""
        rows = self._rotary(rows, positions)
        if self._rounds_cache:
            group, width = (
                (32, rows.shape[1]) if self._config.is_v41 else (64, rows.shape[1] - self._config.qk_rope_head_dim)
            )
            groups = pad(rows[:, :width].float(), (0, -width % group)).unflatten(1, (-1, group))
            scales = (groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / CACHE_LIMIT).log2().ceil().exp2()
            rows[:, :width] = (reference_to_fp8(groups, scales, CACHE_LIMIT).float() * scales).flatten(1)[:, :width]
        return rows
