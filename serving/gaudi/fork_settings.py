"""The runtime profile and the settings file of the fork's V4.1 launcher.

The profile names the patched libraries. The launcher lays the profile's variables over its own environment, and those
of the settings over both. So what Kiln decides must be in the settings.
"""

import os
from dataclasses import replace
from pathlib import Path

from kiln.core.checkpoint.deepseek.prepared import SIDECARS
from kiln.core.checkpoint.files import read_json_object
from kiln.core.disk.cache import cache_entry
from kiln.core.disk.files import file_sha256, fingerprint, write_json
from kiln.core.errors import InputError
from kiln.core.host.hl_smi import VISIBLE_VARIABLE
from kiln.serving.flags import flag_value
from kiln.serving.process.server import Launch

MODULE = "vllm_gaudi.entrypoints.deepseek_v41"
PROFILE_VARIABLE = "KILN_FORK_PROFILE"
PROFILE_FLAG, SETTINGS_FLAG = "--runtime-profile", "--settings"
BRIDGE_VARIABLE = "VLLM_HPU_TP2_FUSED_AR_NORM_BRIDGE"
NO_RUNTIME = (
    f"The fork serves V4.1 with patched libraries. Set {PROFILE_VARIABLE} to the runtime profile that names them, "
    f"such as the runtime.json of its installer, or set {BRIDGE_VARIABLE} and their other variables yourself."
)
SIDECAR_VARIABLES = {
    "wo_a_fp8": "VLLM_HPU_DSV41_WO_A_FP8_SIDECAR",
    "attention_dense_fp8": "VLLM_HPU_DSV41_ATTN_DENSE_FP8_SIDECAR",
    "engram_fp8": "VLLM_HPU_DSV41_ENGRAM_FP8_SIDECAR",
}


def names_runtime(extra_flags: list[str]) -> bool:
    return bool(_profile(extra_flags) or os.environ.get(BRIDGE_VARIABLE))


def profile_flags(extra_flags: list[str]) -> list[str]:
    """Check the operator's profile, and return the flags that name it, unless `extra_flags` do."""
    if flag_value(extra_flags, SETTINGS_FLAG) is not None:
        raise InputError(
            f"Kiln writes the fork's settings, to keep its cards and sidecars. Leave out {SETTINGS_FLAG}, and set "
            f"{PROFILE_VARIABLE} to that file's runtime_profile."
        )
    if not (profile := _profile(extra_flags)):
        return []
    if not (profile.is_file() and isinstance(read_json_object(profile).get("environment"), dict)):
        raise InputError(f"{profile} is no runtime profile of the fork. Give a JSON file with the key environment.")
    return [] if flag_value(extra_flags, PROFILE_FLAG) else [PROFILE_FLAG, str(profile)]


def profile_hash(extra_flags: list[str]) -> str | None:
    """The profile lists the hashes of the fork's compiler and libraries, so its own stands for them."""
    profile = _profile(extra_flags)
    return file_sha256(profile) if profile and profile.is_file() else None


def with_fork_settings(launch: Launch, cache: Path) -> Launch:
    """Give a V4.1 launch, whose cards are chosen, a settings file with those and with the bundle's own sidecars."""
    if MODULE not in launch.command:
        return launch
    sidecars = Path(launch.command[launch.command.index(MODULE) + 1]) / SIDECARS
    pinned = {variable: str(sidecars / name) for name, variable in SIDECAR_VARIABLES.items()}
    # The launcher starts itself again, without Python's -P.
    pinned |= {VISIBLE_VARIABLE: str(launch.env[VISIBLE_VARIABLE]), "PYTHONSAFEPATH": "1"}
    entry = cache_entry(cache, "fork-settings", fingerprint(pinned))
    write_json(settings := entry.folder / "settings.json", {"environment": pinned})
    # With the first of these, the launcher lets the profile win. With the second, it may skip the profile.
    env = {**launch.env, **pinned, "DSV41_RUN_EVIDENCE": None, "DSV41_SERVING_RUNTIME": None}
    command = [*launch.command, SETTINGS_FLAG, str(settings)]
    return replace(launch, command=command, env=env, reads=(*launch.reads, entry.folder))


def _profile(extra_flags: list[str]) -> Path | None:
    named = flag_value(extra_flags, PROFILE_FLAG) or os.environ.get(PROFILE_VARIABLE)
    return Path(named).expanduser().absolute() if named else None
