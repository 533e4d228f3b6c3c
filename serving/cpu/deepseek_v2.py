"""vLLM's DeepSeek V2 and V3, made to read the router's settings as transformers saves them, and the cache's scales."""

import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.model_executor.models import deepseek_v2

_CACHE_SCALE = re.compile(r"\.self_attn\.([qkv]_scale)$")


class DeepseekV2ForCausalLM(deepseek_v2.DeepseekV2ForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.model_config.hf_config
        if config.model_type == "deepseek_v3":  # transformers knows only this router for V3, and does not save its name
            config.topk_method = getattr(config, "topk_method", "noaux_tc")
            config.scoring_func = getattr(config, "scoring_func", "sigmoid")
        elif getattr(config, "topk_method", None) == "greedy":  # which leaves the groups unset
            config.n_group = config.topk_group = 1
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Load with the cache's scales renamed: vLLM 0.35 looks where other models keep theirs, and drops them."""
        return super().load_weights(
            (_CACHE_SCALE.sub(r".self_attn.mla_attn.attn.\1", name), tensor) for name, tensor in weights
        )
