"""Examine this host: what is installed, its cards and CPU, and whether it can serve. Imports neither torch nor vLLM."""

import math
import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kiln.core.choices import Backend
from kiln.core.errors import InputError
from kiln.core.host.accelerators import find_cards
from kiln.core.host.card_locks import card_use
from kiln.kernels.cores import allowed_cpus, quota_in_cores
from kiln.serving.backends import BACKENDS, choose_backend, find_engine
from kiln.serving.cpu.engine import kernel_choice
from kiln.serving.engine_python import engine_versions, installed_version

DISTRIBUTIONS = ("gaudi-kiln", "torch", "transformers", "vllm", "vllm-gaudi", "habana-torch-plugin")
# The vector extensions worth knowing of, as Linux names them on x86 and Arm.
FEATURES = ("avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "asimd", "sve")


def examine_host() -> dict[str, Any]:
    """The report, as JSON. A broken part becomes a problem and its entry None, so that it hides no other."""
    problems: list[str] = []
    warnings: list[str] = []
    versions = {name: installed_version(name) for name in DISTRIBUTIONS}
    kernels = cards = use = backend = None
    try:
        kernels = asdict(kernel_choice())
    except InputError as error:
        problems.append(str(error))
    try:
        versions |= {name: version for name, version in engine_versions().items() if name != "gaudi-kiln"}
        cards = find_cards()
        use = card_use() if cards else None
        backend = choose_backend("auto")
        find_engine(backend, None, 1)
        warnings += BACKENDS[backend].warnings()
    except InputError as error:
        problems.append(str(error))
    if use and use.busy:
        held = f"Another program holds module(s) {', '.join(map(str, use.busy))}: `hl-smi` names it."
        (warnings if use.free or use.locked else problems).append(held)
    return {
        "versions": {"python": platform.python_version(), **versions},
        "cards": asdict(cards) if cards else None,
        "modules": asdict(use) if use else None,
        "backend": backend,
        "backends": {name: _obstacle(name) for name in BACKENDS},
        "cpu": _cpu(),
        "kernels": kernels,
        "problems": list(dict.fromkeys(problems)),
        "warnings": warnings,
    }


def _obstacle(backend: Backend) -> str | None:
    """Why this host cannot serve on it. None if it can."""
    try:
        find_engine(backend, None, 1)
    except InputError as error:
        return str(error)
    return None


def _cpu() -> dict[str, Any]:
    cpuinfo, quota = Path("/proc/cpuinfo"), quota_in_cores()
    words = set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()
    return {
        "architecture": platform.machine(),
        "features": [feature for feature in FEATURES if feature in words],
        "allowed": len(allowed_cpus()),
        "quota": quota if math.isfinite(quota) else None,
    }
