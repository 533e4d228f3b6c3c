"""What Kiln adds to vllm-gaudi's workers. vLLM gets a copy of this one file, so it needs no Kiln beside it."""

import os
from functools import wraps
from typing import Any

NAME = "kiln_gaudi"  # of the copy, and of its entry point
MODULES_VARIABLE = "KILN_MODULES"  # all that were leased; vLLM may narrow its own list for a data parallel rank
FLAT_STATES_VARIABLE = "KILN_UNFLATTEN_STATES"


def register() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    if getattr(init_device := WorkerWrapperBase.init_device, "is_kilns", False):
        return

    @wraps(init_device)
    def on_own_card(wrapper: Any) -> None:
        take_module(wrapper.worker.local_rank, wrapper.vllm_config.parallel_config)
        init_device(wrapper)
        if os.environ.get(FLAT_STATES_VARIABLE):
            _unflatten_states(wrapper.worker.model_runner)

    on_own_card.is_kilns = True  # type: ignore[attr-defined]
    WorkerWrapperBase.init_device = on_own_card


def take_module(local_rank: int, parallel: Any) -> None:
    """Name this worker's card. Intel's bridge would take any that is free, whatever HABANA_VISIBLE_MODULES says."""
    if leased := os.environ.get(MODULES_VARIABLE):
        place = parallel.data_parallel_index * parallel.world_size + local_rank
        os.environ["HLS_MODULE_ID"] = leased.split(",")[place]


def _unflatten_states(runner: Any) -> None:
    """Prompt logprobs need hidden states as [batch, tokens, hidden], and most MoE models give [tokens, hidden]."""
    execute = runner._execute_model_generic

    def unflattened(token_ids: Any, *args: Any, **options: Any) -> tuple[Any, ...]:
        states, *others = execute(token_ids, *args, **options)
        return states.view(len(token_ids), -1, states.shape[-1]), *others

    runner._execute_model_generic = unflattened
