"""What a vLLM server must be started with to run on Kiln's CPU platform. Imports neither torch nor vLLM."""

TARGET_VARIABLE = "KILN_CPU_TARGET"


def server_flags(kv_cache_bytes: int) -> list[str]:
    return ["--dtype", "bfloat16", "--block-size", "16", "--kv-cache-memory-bytes", str(kv_cache_bytes)]


def server_environment(target: str) -> dict[str, str | None]:
    return {TARGET_VARIABLE: target, "VLLM_TARGET_DEVICE": None, "VLLM_HOST_IP": "127.0.0.1"}
