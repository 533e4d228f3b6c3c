"""Keep a Gaudi's compiled graphs between boots, under a key of all that could make them stale."""

import logging
import os
import shutil
from dataclasses import replace
from pathlib import Path

from kiln.core.disk.cache import Entry
from kiln.core.disk.files import atomic_folder, file_sha256, fingerprint
from kiln.core.errors import InputError
from kiln.core.host.hl_smi import VISIBLE_VARIABLE, list_modules
from kiln.serving.engine_python import engine_versions
from kiln.serving.flags import flag_value, without_flags
from kiln.serving.gaudi.fork_settings import PROFILE_FLAG
from kiln.serving.process.server import Launch

log = logging.getLogger(__name__)

CACHE_VARIABLE = "PT_HPU_RECIPE_CACHE_CONFIG"
LOCAL_VARIABLE = "KILN_LOCAL_GRAPHS"
LIMIT_MEGABYTES = 16_384
_DECIDING_PREFIXES = ("PT_", "VLLM_", "HABANA_", "HPU_", "GC_", "ENABLE_", "RUNTIME_SCALE_", "QUANT_CONFIG")
_NOT_DECIDING = (CACHE_VARIABLE, VISIBLE_VARIABLE, "HABANA_LOGS", "VLLM_API_KEY")
_FILE_VARIABLES = ("QUANT_CONFIG", "VLLM_BUCKETING_FROM_FILE")


def with_compile_cache(launch: Launch, root: Path, weights: str) -> Launch:
    """Point the launch at its cache, unless the user has one. `weights` is in the key: graphs hold the scales."""
    if os.environ.get(CACHE_VARIABLE) or "," in str(root):  # the variable cannot hold a comma in a path
        return launch
    folder = root / _key(launch, weights)[:32]
    return replace(launch, env={**launch.env, CACHE_VARIABLE: _setting(folder)}, ready_marker=_marker(folder))


def with_local_graphs(launch: Launch) -> Launch:
    """Compile on the local disk that the operator names: graphs are copied there, and back after a first warm-up.

    The bridge's locks do not hold on a network disk, and a first boot clears its folder under any other server.
    """
    if not (launch.ready_marker and (named := os.environ.get(LOCAL_VARIABLE))):
        return launch
    shared = launch.ready_marker.with_suffix("")
    local = Path(named).expanduser().absolute() / shared.name
    if "," in str(local):
        raise InputError(f"{CACHE_VARIABLE} cannot hold the comma in {local}. Set {LOCAL_VARIABLE} to another folder.")
    try:
        local.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {named}: {error.strerror}. Correct {LOCAL_VARIABLE}.") from None
    _copy_warm(shared, local)

    def check_and_share() -> None:
        if launch.check_boot:
            launch.check_boot()
        _marker(local).touch()
        _copy_warm(local, shared)

    env = {**launch.env, CACHE_VARIABLE: _setting(local)}
    return replace(launch, env=env, ready_marker=None, check_boot=check_and_share)


def _marker(folder: Path) -> Path:
    """It appears once a warm-up has finished. Until then, a killed server may have left a file half written."""
    return folder.with_suffix(".warm")


def _setting(folder: Path) -> str:
    # In some modes the bridge appends the rank to the path, hence the slash.
    return f"{folder}/,{not _marker(folder).exists()},{LIMIT_MEGABYTES}"


def _copy_warm(source: Path, target: Path) -> None:
    """Copy a warm cache over one that is not. Failing at it costs only a warm-up."""
    if not _marker(source).exists():
        return
    try:
        with Entry(target).locked():
            if not _marker(target).exists():
                with atomic_folder(target) as scratch:
                    shutil.copytree(source, scratch, copy_function=shutil.copyfile, dirs_exist_ok=True)
            _marker(target).touch()  # pruning goes by the last use
    except (OSError, InputError):
        log.warning("The compiled graphs could not be copied from %s to %s. Check the room there.", source, target)


def _key(launch: Launch, weights: str) -> str:
    env = {
        name: file_sha256(Path(value)) if name in _FILE_VARIABLES and Path(value).is_file() else value
        for name, value in {**os.environ, **launch.env}.items()
        if value is not None and name.startswith(_DECIDING_PREFIXES) and name not in _NOT_DECIDING
    }
    first_flag = launch.command.index("--host")  # before it stand the program and the model's folder
    flags = without_flags(launch.command[first_flag:], "--host", "--port", "--served-model-name", "--api-key")
    if profile := flag_value(flags, PROFILE_FLAG):  # it holds the hashes of the fork's compiler and libraries
        env[PROFILE_FLAG] = file_sha256(Path(profile)) if Path(profile).is_file() else profile
    cards = sorted({(module.name, module.driver) for module in list_modules() or ()})
    return fingerprint(weights, engine_versions(), cards, flags, env)
