"""The platform as vLLM sees it. Not a subclass of vLLM's CPU platform, which needs its compiled kernels."""

from typing import TYPE_CHECKING, Any, ClassVar

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from kiln.core.models.families import OWN_FORMAT_FAMILIES
from kiln.serving.cpu.scales import fp8_limit
from kiln.serving.cpu.settings import BLOCK_SIZE

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_CACHE_BYTES = 1 << 30
FIT_TO_CACHE = -1  # as --max-model-len auto


class KilnPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = "cpu"  # parsed as a torch device
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    simple_compile_backend = "eager"
    supported_quantization: ClassVar[list[str]] = ["compressed-tensors"]

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        fp8_limit()
        model, cache, parallel = vllm_config.model_config, vllm_config.cache_config, vllm_config.parallel_config
        if vllm_config.lora_config:
            raise ValueError("Kiln's CPU backend does not serve LoRA adapters; merge the adapter into the checkpoint")
        # BF16 as on a Gaudi. Kiln's own model class can also be compared with its definition, in float32.
        has_float32 = model and model.hf_config.model_type in OWN_FORMAT_FAMILIES
        if model and model.dtype != torch.bfloat16 and not (has_float32 and model.dtype == torch.float32):
            raise ValueError(f"Kiln's CPU backend computes in BF16, not {model.dtype}; pass --dtype bfloat16")
        if cache.user_specified_block_size and cache.block_size % BLOCK_SIZE:
            raise ValueError(f"Kiln's CPU backend needs a --block-size that is a multiple of {BLOCK_SIZE}")
        if model and model.original_max_model_len is None:
            model.original_max_model_len = FIT_TO_CACHE
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or DEFAULT_CACHE_BYTES
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "kiln.serving.cpu.worker.KilnWorker"
        parallel.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False  # there is no device to overlap with
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.cudagraph_capture_sizes = []

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise ValueError("Kiln's CPU backend has latent or sparse attention only for DeepSeek V2, V3, V4 and V4.1")
        return "kiln.serving.cpu.attention.KilnAttentionBackend"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "kiln.serving.cpu.worker.KilnCommunicator"

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True  # the runner that needs no Triton

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are built for CUDA."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is only one."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM seeds torch's CPU generator itself."""
