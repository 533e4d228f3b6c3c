"""What a vLLM server must be started with to run on Kiln's CPU platform. Imports neither torch nor vLLM."""

import os

TARGET_VARIABLE = "KILN_CPU_TARGET"
BIND_VARIABLE = "KILN_CPU_BIND"
REPLAY_VARIABLE = "KILN_CPU_REPLAY"
SPLIT_ROUTER_VARIABLE = "KILN_CPU_SPLIT_ROUTER"
BLOCK_SIZE = 32  # the attention kernel's page
STEP_TOKENS = 2048


def server_flags(kv_cache_bytes: int) -> list[str]:
    return [
        *("--dtype", "bfloat16"),
        *("--block-size", str(BLOCK_SIZE)),
        *("--kv-cache-memory-bytes", str(kv_cache_bytes)),
        # vLLM would size these two for a GPU with as much memory as this host.
        *("--max-num-seqs", "64"),
        *("--max-num-batched-tokens", str(STEP_TOKENS)),
    ]


def server_environment(target: str) -> dict[str, str | None]:
    """The variables that a server needs. None removes one."""
    return {
        TARGET_VARIABLE: target,
        "VLLM_TARGET_DEVICE": None,  # "cpu" would select vLLM's own platform
        "VLLM_PLUGINS": "kiln",  # vLLM allows one platform, and vllm-gaudi may be installed too
        "CUDA_VISIBLE_DEVICES": "-1",  # were a GPU visible, or this empty, vLLM would call Triton on CPU tensors
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        # The kernels bring their own threads. Without other pools it is safe to fork, which saves importing twice.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        "MKL_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
        "TORCHDYNAMO_DISABLE": "1",
    }


def switched_on(variable: str, default: bool) -> bool:
    value = os.environ.get(variable) or str(int(default))
    if value not in ("0", "1"):
        raise ValueError(f"{variable} must be 0 or 1, not {value!r}")
    return value == "1"
