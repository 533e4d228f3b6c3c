"""Keep a Gaudi's compiled graphs between boots, under a key of all that could make them stale."""

import os
from dataclasses import replace
from pathlib import Path

from kiln.core.disk.files import file_sha256, fingerprint
from kiln.core.host.hl_smi import VISIBLE_VARIABLE, list_modules
from kiln.serving.engine_python import engine_versions
from kiln.serving.flags import without_flags
from kiln.serving.process.server import Launch

CACHE_VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"
LIMIT_MEGABYTES = 16_384
_DECIDING_PREFIXES = ("PT_", "VLLM_", "HABANA_", "HPU_", "GC_", "ENABLE_", "RUNTIME_SCALE_", "QUANT_CONFIG")
_NOT_DECIDING = (CACHE_VARIABLE, VISIBLE_VARIABLE, "HABANA_LOGS", "VLLM_API_KEY")
_FILE_VARIABLES = ("QUANT_CONFIG", "VLLM_BUCKETING_FROM_FILE")


def with_compile_cache(launch: Launch, root: Path, weights: str) -> Launch:
    """Point the launch at its cache, unless the user has one. `weights` is in the key: graphs hold the scales."""
    if os.environ.get(CACHE_VARIABLE) or "," in str(root):  # the variable cannot hold a comma in a path
        return launch
    folder = root / _key(launch, weights)[:32]
    # Until one warm-up has finished, the folder may hold a file that a killed server left half written.
    marker = folder.with_suffix(".warm")
    # In some modes the bridge appends the rank to the path, hence the slash.
    setting = f"{folder}/,{not marker.exists()},{LIMIT_MEGABYTES}"
    return replace(launch, env={**launch.env, CACHE_VARIABLE: setting}, ready_marker=marker)


def _key(launch: Launch, weights: str) -> str:
    env = {
        name: file_sha256(Path(value)) if name in _FILE_VARIABLES and Path(value).is_file() else value
        for name, value in {**os.environ, **launch.env}.items()
        if value is not None and name.startswith(_DECIDING_PREFIXES) and name not in _NOT_DECIDING
    }
    first_flag = launch.command.index("--host")  # before it stand the program and the model's folder
    flags = without_flags(launch.command[first_flag:], "--host", "--port", "--served-model-name", "--api-key")
    cards = sorted({(module.name, module.driver) for module in list_modules() or ()})
    return fingerprint(weights, engine_versions(), cards, flags, env)
