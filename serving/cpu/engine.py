"""The cpu backend as Kiln sees it from outside the server: what must be installed, and how it is started."""

import platform
import sys
from pathlib import Path

from kiln.core.choices import Target
from kiln.core.errors import InputError
from kiln.kernels.registry import KernelChoice, describe_choice
from kiln.serving.cpu import settings
from kiln.serving.deployment import Deployment
from kiln.serving.engine_python import PYTHON_VARIABLE, engine_versions, vllm_python

VLLM_VERSION = "0.35.0"


def python() -> str:
    """A python that has vllm-gaudi was named for the other backends, and its vLLM is the plugin's."""
    return sys.executable if engine_versions()["vllm-gaudi"] else vllm_python()


def flags(deployment: Deployment) -> list[str]:
    return settings.server_flags(deployment.cpu_cache_bytes)


def environment(deployment: Deployment) -> dict[str, str | None]:
    # Halved weights and doubled scales reach about as far on a Gaudi 2 as the given ones do on a Gaudi 3.
    return settings.server_environment("gaudi3" if deployment.beyond_range else deployment.target)


def describe(target: Target | None, workers: int) -> tuple[str, str]:
    versions = engine_versions(python())
    vllm = versions["vllm"]
    if vllm is None or vllm.partition("+")[0] != VLLM_VERSION:
        raise InputError(
            f"The backend cpu needs vLLM {VLLM_VERSION}, and {f'{vllm} is' if vllm else 'none is'} installed. "
            "Install Kiln with its cpu extra, or stop before serving with `kiln run --until prepare`."
        )
    if not versions["gaudi-kiln"]:
        raise InputError(f"The backend cpu is a plugin of Kiln's. Install Kiln where {PYTHON_VARIABLE} points too.")
    choice = kernel_choice()
    kernels = f"{choice.variant} kernels{', a fallback' if choice.fallback else ''}"
    software = f"vllm {vllm}, kiln {versions['gaudi-kiln']} ({kernels}), torch {versions['torch']}"
    return software, f"{choice.threads} {_processor()} cores"


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def kernel_choice() -> KernelChoice:
    try:
        return describe_choice()
    except (ValueError, ImportError) as error:
        raise InputError(f"{error}.") from None
