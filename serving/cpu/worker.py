"""The process that holds one rank of the model."""

import mmap
from contextlib import AbstractContextManager, nullcontext

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (stubs torch's streams and events, so it precedes the worker)
from vllm import _cpu_ops
from vllm.logger import init_logger
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker import utils as worker_utils
from vllm.v1.worker.cpu import logprob, sampler
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from kiln.kernels import cores, registry
from kiln.serving.cpu import batch_ops, sampling_ops
from kiln.serving.cpu.runner import KilnRunner

logger = init_logger("vllm.kiln")  # only loggers under `vllm` reach the server's log


class KilnWorker(Worker):
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        _supply_missing_parts()
        threads = max(1, cores.thread_budget() // self.parallel_config.world_size)
        registry.native().set_threads(threads)
        logger.info("Kiln runs its %s kernels on %d threads", registry.variant(), threads)
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        init_workspace_manager(self.device)
        self.model_runner = KilnRunner(self.vllm_config, self.device)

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
    worker_utils._allocate_kv_cache_buffer = _untouched_zeros


def _untouched_zeros(size: int, device: torch.device) -> torch.Tensor:
    """A cache takes up memory only as its blocks come into use."""
    return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.int8)
