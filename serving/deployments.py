"""How to serve a folder: a bundle says so in its manifest, and a plain checkpoint gets defaults."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.core.bundle.manifest import Manifest, damaged_files, describe_problems, is_bundle, read_manifest
from kiln.core.checkpoint.deepseek.config import is_v4_config
from kiln.core.checkpoint.source import read_json_object
from kiln.core.choices import Backend
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError, KilnError
from kiln.core.host.accelerators import find_cards
from kiln.core.models.architecture import Architecture
from kiln.core.models.deepseek_v4 import V4Architecture
from kiln.core.models.families import OWN_FORMAT_FAMILIES
from kiln.core.models.opening import model_type_in
from kiln.serving.engine_python import engine_versions
from kiln.serving.flags import flag_value
from kiln.serving.gaudi.compatibility import corrupts_fp8_cache
from kiln.serving.launch import CACHE_FLAG, Deployment, cache_bytes_for, declares_fp8_cache

log = logging.getLogger(__name__)

FIRST_JUDGED_CONTEXT = 4096  # the gate's default while manifests did not record it
V4_REQUESTS = (8192, 4)  # tokens, and how many at once: what `kiln serve` leaves room for on a CPU


def describe_model(folder: Path, name: str, tp: int | None, extra_flags: list[str], *, check_files: bool) -> Deployment:
    if not is_bundle(folder):
        return _with_room_for_state(_describe_checkpoint(folder, name, tp or 1, extra_flags))
    manifest = read_manifest(folder)
    if check_files and (problems := damaged_files(folder, manifest, served_only=True)):
        raise KilnError(describe_problems(folder, problems))
    return _with_room_for_state(resized(describe_bundle(folder, manifest, name, extra_flags), tp=tp))


def describe_bundle(folder: Path, manifest: Manifest, name: str, extra_flags: list[str]) -> Deployment:
    settings: dict[str, Any] = manifest.launch.model_dump() | {"max_model_len": _served_limit(folder, manifest)}
    return Deployment(folder, name, manifest.target, prepared=True, extra_flags=extra_flags, **settings)


def resized(
    deployment: Deployment,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    expert_parallel: bool | None = None,
) -> Deployment:
    """None leaves a size as it is."""
    before = (deployment.tp, deployment.pp, deployment.expert_parallel)
    tp, pp = tp or deployment.tp, pp or deployment.pp
    expert_parallel = deployment.expert_parallel if expert_parallel is None else expert_parallel
    same_shares = (tp, pp, expert_parallel) == before
    if deployment.prepared and not same_shares:
        config = read_json_object(deployment.folder / "config.json")
        if is_v4_config(config):
            sizes = f"--tp {deployment.tp} --pp {deployment.pp}"
            raise InputError(f"{deployment.folder} is cut for {sizes}. Serve it so, or prepare it at the other sizes.")
        config.pop("quantization_config", None)
        Architecture(config).check_parallel_size(tp, expert_parallel, pp)
    dp = dp or deployment.dp
    rank_files = deployment.rank_files and same_shares and dp == deployment.dp
    return replace(deployment, tp=tp, pp=pp, dp=dp, expert_parallel=expert_parallel, rank_files=rank_files)


def with_sound_cache(deployment: Deployment, backend: Backend, *, insists: bool) -> Deployment:
    """With a BF16 cache where an FP8 one would corrupt batches. Naming a type among vLLM's own flags insists too."""
    # INC and the fork bring their own attention.
    is_spared = deployment.inc or model_type_in(deployment.folder) in OWN_FORMAT_FAMILIES
    insists = insists or flag_value(deployment.extra_flags, CACHE_FLAG) is not None
    if backend != "hpu" or deployment.kv_cache != "fp8" or is_spared or insists:
        return deployment
    # A plain checkpoint runs on whatever cards there are. A dry run without any must suit both generations.
    generation = deployment.target if deployment.prepared else cards.generation if (cards := find_cards()) else "gaudi2"
    if not corrupts_fp8_cache(generation, plugin := engine_versions()["vllm-gaudi"]):
        return deployment
    log.warning(
        "%s gets a BF16 KV cache in place of its FP8 one: on Gaudi 2, Intel reports corrupt batches with an FP8 cache "
        "before vllm-gaudi 0.33, and %s is installed. Upgrade it, or insist with --kv-cache fp8.",
        deployment.name,
        plugin or "none",
    )
    return replace(deployment, kv_cache="bf16")


def weights_identity(deployment: Deployment) -> str:
    """Changes when what vLLM would load does. Files without a manifest are known by their size and time."""
    if is_bundle(deployment.folder):
        return read_manifest(deployment.folder).model_fingerprint
    files = sorted(path for path in deployment.folder.iterdir() if path.is_file())
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return fingerprint(stamps, deployment.inc and deployment.inc.measurements)


def _served_limit(folder: Path, manifest: Manifest) -> int | None:
    """The recipe's own limit, or else as far as the gate judged."""
    judged = manifest.verification
    if (limit := manifest.launch.max_model_len or (judged and judged.max_model_len)) or not judged:
        return limit or None
    config = read_json_object(folder / "config.json")
    if not is_v4_config(config):
        config.pop("quantization_config", None)
    architecture = V4Architecture(config) if is_v4_config(config) else Architecture(config)
    return min(FIRST_JUDGED_CONTEXT, architecture.max_positions)


def _with_room_for_state(deployment: Deployment) -> Deployment:
    """At its published size, one request of V4 would not fit in the usual cache."""
    if not is_v4_config(config := read_json_object(deployment.folder / "config.json")):
        return deployment
    needed = cache_bytes_for(V4Architecture(config), *V4_REQUESTS)
    return replace(deployment, cpu_cache_bytes=max(deployment.cpu_cache_bytes, needed))


def _describe_checkpoint(folder: Path, name: str, tp: int, extra_flags: list[str]) -> Deployment:
    config = read_json_object(folder / "config.json")
    quantization = config.get("quantization_config")
    method = str(quantization.get("quant_method")).lower() if isinstance(quantization, dict) else None
    # Only the cpu backend reads the target, and Gaudi 3's range is that of FP8 checkpoints made elsewhere.
    return Deployment(
        folder,
        name,
        "gaudi3",
        prepared=False,
        kv_cache="fp8" if declares_fp8_cache(folder) else "bf16",
        tp=tp,
        extra_flags=extra_flags,
        quantized_by=method,
    )
