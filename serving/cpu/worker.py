"""The process that holds one rank of the model."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (stubs torch's streams and events, so it precedes the worker)
from torch import Tensor
from vllm import _cpu_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.cpu import logprob, sampler
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from kiln.kernels import registry
from kiln.kernels.replay import run_as_step
from kiln.serving.cpu import batch_ops, sampling_ops
from kiln.serving.cpu.memory import untouched_zeros
from kiln.serving.cpu.placement import Placement, bind_threads, plan_placement
from kiln.serving.cpu.runner import KilnRunner
from kiln.serving.cpu.settings import BIND_VARIABLE, switched_on

logger = init_logger("vllm.kiln")  # only loggers under `vllm` reach the server's log


class KilnCommunicator(CpuCommunicator):
    """vLLM's gloo communicator, with an all-reduce that a recorded step can repeat."""

    def all_reduce(self, input_: Tensor) -> Tensor:
        run_as_step(partial(super().all_reduce, input_))  # in place
        return input_


class KilnWorker(Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        _supply_missing_parts()
        may_bind = switched_on(BIND_VARIABLE, default=True) and self.parallel_config.data_parallel_size == 1
        placement = plan_placement(self.local_rank, self.parallel_config.local_world_size, may_bind)
        self._pending_placement: Placement | None = placement
        registry.native().set_threads(placement.threads)
        logger.info("Kiln runs its %s kernels on %s", registry.variant(), placement)
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        self.model_runner = KilnRunner(self.vllm_config, self.device)

    def execute_model(self, scheduler_output: Any) -> Any:
        # Not sooner: threads that vLLM starts while it boots would inherit this one's single CPU.
        if placement := self._pending_placement:
            self._pending_placement = None
            bind_threads(placement, registry.native().worker_ids())
        return super().execute_model(scheduler_output)

    def determine_available_memory(self) -> int:
        return self.cache_config.kv_cache_memory_bytes

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        return nullcontext()  # the pools serve sleep mode, which a CPU lacks


def _supply_missing_parts() -> None:
    for operator in (*batch_ops.OPERATORS, *sampling_ops.OPERATORS):
        setattr(_cpu_ops, operator.__name__, operator)
    sampler.compute_topk_scores = sampling_ops.with_native_scores(logprob.compute_topk_scores)
    logprob.compute_topk_scores = sampler.compute_topk_scores
    worker_utils._allocate_kv_cache_buffer = untouched_zeros
    sampler.apply_top_k_top_p = sampling_ops.keep_top_k_top_p
