"""Load a worker's weights from its own files.

vLLM's `sharded_state` format does not serve here: it knows no pipeline stage, and it holds parameters as one
platform has already repacked them, so only a running server on the same cards can write it.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_pp_group, get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from kiln.core.bundle.compressed.rank_files import rank_folder, read_rank_files
from kiln.core.models.rank_shares import Layout

log = init_logger("vllm.kiln")


class RankLoader(DefaultModelLoader):
    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Tensor]]:
        parallel, tp, pp = get_current_vllm_config().parallel_config, get_tp_group(), get_pp_group()
        if model_config.is_moe and (parallel.data_parallel_size > 1 or parallel.expert_placement_strategy != "linear"):
            raise ValueError("Per-rank files hold experts for linear placement without data parallelism")
        bundle, layout = Path(model_config.model), Layout(tp.world_size, pp.world_size, parallel.enable_expert_parallel)
        log.info("Loading weights from %s", rank_folder(bundle, pp.rank_in_group, tp.rank_in_group))
        self.counter_before_loading_weights = time.perf_counter()
        return read_rank_files(bundle, layout, pp.rank_in_group, tp.rank_in_group)
