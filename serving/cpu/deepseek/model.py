"""The network as a vLLM model. It reads its own weights, and asks vLLM only for pages and collectives."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from vllm.distributed import get_pp_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.interfaces import SupportsPP
from vllm.sequence import IntermediateTensors

from kiln.core.checkpoint.deepseek.sizes import page_tokens, recent_tokens
from kiln.serving.cpu.deepseek.network import Network, Residual
from kiln.serving.cpu.deepseek.state import Step
from kiln.serving.cpu.deepseek.weights import Place, Weights
from kiln.serving.cpu.paged_rows import PagedRows, group_rows
from kiln.serving.cpu.scales import fp8_limit


class DeepseekV4ForCausalLM(nn.Module, SupportsPP):
    requires_raw_input_tokens = True  # routing tables and Engram read them, in any stage
    is_replayable = False  # the number of summaries decides shapes

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        folder, parallel = Path(vllm_config.model_config.model), vllm_config.parallel_config
        if not folder.is_dir():
            raise ValueError(f"Kiln's DeepSeek V4 reads a folder, and {folder} is none; start it with `kiln serve`")
        if parallel.enable_expert_parallel or parallel.data_parallel_size > 1:
            raise ValueError("Kiln's DeepSeek V4 has neither expert nor data parallelism; use --tp or --pp")
        if vllm_config.cache_config.cache_dtype != "auto":
            raise ValueError("Kiln's DeepSeek V4 rounds its caches as the model defines; drop --kv-cache-dtype")
        tp, pp = get_tp_group(), get_pp_group()
        place = Place(tp.world_size, tp.rank_in_group, pp.world_size, pp.rank_in_group, tp.all_reduce, tp.all_gather)
        self.network = Network(Weights(folder, place, vllm_config.model_config.dtype, fp8_limit()))
        config = self.network.config
        page, reach = page_tokens(config, vllm_config.cache_config.block_size), recent_tokens(config)
        self.caches = nn.ModuleList(
            PagedRows(rows.name, rows.width, rows.dtype, page, rows.tokens_per_row, reach if rows.is_recent else None)
            for rows in self.network.state
        )

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: Any, layer_configs: dict[str, Any]) -> list[Any]:
        return group_rows(layer_configs)

    def load_weights(self, weights: Any) -> None:
        """Does nothing: the network has read its own, so vLLM's stream of them is never started."""

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.network.embed(input_ids.long())

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: torch.dtype, device: torch.device) -> Any:
        shape = (batch_size, self.network.config.hc_mult, self.network.config.hidden_size)
        return IntermediateTensors(
            Residual(torch.zeros(shape, dtype=dtype), torch.zeros(shape[:2], dtype=torch.float32))._asdict()
        )

    def forward(
        self, input_ids: Tensor, positions: Tensor, intermediate_tensors: Any = None, inputs_embeds: None = None
    ) -> Any:
        for rows, cache in zip(self.network.state, self.caches, strict=True):
            rows.pages = cast(PagedRows, cache).kv_cache
        step = Step(input_ids.long(), positions, get_forward_context().attn_metadata)
        residual = self.network.run(step, None if self.network.is_first else Residual(**intermediate_tensors.tensors))
        return self.network.hidden(residual) if self.network.is_last else IntermediateTensors(residual._asdict())

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.network.logits(hidden_states)
