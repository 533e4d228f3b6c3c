"""The backend `emulated` from outside the server: what must be installed, and what it adds to a Gaudi's launch."""

from pathlib import Path

from kiln.core.choices import Target
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError
from kiln.core.numerics.devices import DEVICES
from kiln.serving.deployment import Deployment, config_in
from kiln.serving.engine_python import PYTHON_VARIABLE, engine_versions, host_setting
from kiln.serving.gaudi import launch as gaudi
from kiln.serving.gaudi.buckets.shapes import BLOCK
from kiln.serving.gaudi.compatibility import MATRIX, Stack, check_stack
from kiln.serving.gaudi.quirks import version_numbers

BRIDGE = Path(__file__).with_name("bridge")
FREE_OVER_CACHE = 1.5  # of the memory that a card calls free, vLLM and the plugin keep a fifth for themselves


def describe(target: Target | None, workers: int) -> tuple[str, str]:
    versions = engine_versions()
    if not ((vllm := versions["vllm"]) and (plugin := versions["vllm-gaudi"])):
        raise InputError(
            f"The backend emulated needs Intel's vllm-gaudi and its vLLM. Set {PYTHON_VARIABLE} to a python that "
            "has them, or use --backend cpu."
        )
    # Any torch will do, since Intel's bridge is not used.
    if problems := [mismatch.text for mismatch in check_stack(Stack(plugin, vllm, None, None)) if mismatch.fatal]:
        raise InputError(" ".join(problems))
    software = f"vllm {vllm}, vllm-gaudi {plugin}, torch {versions['torch']}, CPU bridge {fingerprint(site())[:8]}"
    return software, f"{workers} x emulated {DEVICES[target].label if target else 'card'}"


def environment(deployment: Deployment) -> dict[str, str | None]:
    software = MATRIX.get(version_numbers(engine_versions()["vllm-gaudi"] or ""), MATRIX[max(MATRIX)])[0][-1]
    return gaudi.environment(deployment) | {
        "KILN_EMULATED_CARD": deployment.target,
        "KILN_EMULATED_BYTES": str(int(FREE_OVER_CACHE * _cache_bytes(deployment))),
        "VLLM_BUILD": ".".join(map(str, (*software, 999))),  # the Gaudi software, by which the plugin picks features
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",  # Intel's own bridge may be installed there
        "TORCHDYNAMO_DISABLE": "1",
        # Nothing is compiled, so warming up is worth its time only to try a bucket file.
        "VLLM_SKIP_WARMUP": host_setting("VLLM_SKIP_WARMUP") or ("false" if deployment.buckets else "true"),
        "CALC_SCALE_WITH_CGUID": "false",  # so INC computes scales in torch, and not with a kernel of the card's
        "CUDA_VISIBLE_DEVICES": "-1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _cache_bytes(deployment: Deployment) -> int:
    """INC converts the whole cache back and forth in every step, which only a compiler leaves out. So keep it small."""
    if not deployment.inc:
        return deployment.cpu_cache_bytes
    from kiln.core.models.architecture import Architecture  # loads torch, which `kiln doctor` must not

    architecture = Architecture(config_in(deployment.folder))
    needed = architecture.cache_bytes(deployment.max_model_len or architecture.max_positions, 1, BLOCK, 0)
    return min(needed, deployment.cpu_cache_bytes)


def site() -> dict[str, str]:
    bridge = {f"habana_frameworks/torch/{file.name}": file.read_text("utf-8") for file in sorted(BRIDGE.glob("*.py"))}
    return gaudi.site() | {"habana_frameworks/__init__.py": ""} | bridge
