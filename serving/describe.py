"""Describe a folder as a Deployment: a bundle by its manifest, and a plain checkpoint with defaults."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kiln.core.bundle.compressed.group_sizes import check_packed_splits
from kiln.core.bundle.kinds import kind_of
from kiln.core.bundle.manifest import Manifest, damaged_files, describe_problems, is_bundle, read_manifest
from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError, KilnError
from kiln.core.models.architecture import Architecture
from kiln.core.models.opening import open_architecture
from kiln.serving.cpu import settings as cpu_settings
from kiln.serving.deployment import Deployment, config_in, declares_fp8_cache, family_in, quant_method
from kiln.serving.gaudi.fork_launchers import LAUNCHERS

FIRST_JUDGED_CONTEXT = 4096  # the gate's default while manifests did not record it
STATE_REQUESTS = (8192, 4)  # tokens, and how many at once: what `kiln serve` leaves room for on a CPU


def cache_bytes_for(architecture: Architecture, length: int, requests: int) -> int:
    """The cpu backend's cache for this many requests at once."""
    return architecture.cache_bytes(length, requests, cpu_settings.BLOCK_SIZE, cpu_settings.STEP_TOKENS)


def describe_model(folder: Path, name: str, tp: int | None, extra_flags: list[str], *, check_files: bool) -> Deployment:
    if not is_bundle(folder):
        return _with_room_for_state(_describe_checkpoint(folder, name, tp or 1, extra_flags))
    manifest = read_manifest(folder)
    if check_files and (problems := damaged_files(folder, manifest, served_only=True)):
        raise KilnError(describe_problems(folder, problems))
    return _with_room_for_state(resized(describe_bundle(folder, manifest, name, extra_flags), tp=tp))


def describe_bundle(folder: Path, manifest: Manifest, name: str, extra_flags: list[str]) -> Deployment:
    """As its manifest says, and up to the recipe's own limit or else as far as the gate judged."""
    settings: dict[str, Any] = manifest.launch.model_dump() | {"loader": kind_of(manifest).loader}
    settings["quantized_by"] = quant_method(folder) if manifest.kind == "adopted" else None
    deployment = Deployment(folder, name, manifest.target, prepared=True, extra_flags=extra_flags, **settings)
    if deployment.max_model_len or not (judged := manifest.verification):
        return deployment
    limit = judged.max_model_len or min(
        FIRST_JUDGED_CONTEXT, architecture_in(deployment.folder, deployment.loader).max_positions
    )
    return replace(deployment, max_model_len=limit)


def resized(
    deployment: Deployment,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    expert_parallel: bool | None = None,
) -> Deployment:
    """The deployment at other parallel sizes, if the model splits so. None leaves a size as it is."""
    before = (deployment.tp, deployment.pp, deployment.expert_parallel)
    tp, pp = tp or deployment.tp, pp or deployment.pp
    expert_parallel = deployment.expert_parallel if expert_parallel is None else expert_parallel
    same_shares = (tp, pp, expert_parallel) == before
    if deployment.prepared and not same_shares:
        if deployment.loader == "fork":
            sizes = f"--tp {deployment.tp} --pp {deployment.pp}"
            raise InputError(f"{deployment.folder} is cut for {sizes}. Serve it so, or prepare it at the other sizes.")
        (architecture := architecture_in(deployment.folder, deployment.loader)).check_parallel_size(
            tp, expert_parallel, pp
        )
        check_packed_splits(deployment.folder, architecture, tp, expert_parallel)
    dp = dp or deployment.dp
    rank_files = deployment.rank_files and same_shares and dp == deployment.dp
    return replace(deployment, tp=tp, pp=pp, dp=dp, expert_parallel=expert_parallel, rank_files=rank_files)


def weights_identity(deployment: Deployment) -> str:
    """A hash of what vLLM would load. Files without a manifest are known by their size and time."""
    if is_bundle(deployment.folder):
        return read_manifest(deployment.folder).model_fingerprint
    files = sorted(path for path in deployment.folder.iterdir() if path.is_file())
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return fingerprint(stamps, deployment.inc and deployment.inc.measurements)


def architecture_in(folder: Path, loader: str) -> Architecture:
    """The architecture of a bundle, or of a checkpoint that the fork loads."""
    config = config_in(folder)
    if loader == "stock":  # then this is Kiln's own addition; the fork's is part of the model
        config.pop("quantization_config", None)
    return open_architecture(config)


def _with_room_for_state(deployment: Deployment) -> Deployment:
    """Enlarge the cpu backend's cache for the fork's models, of which one request would not fit in the usual one."""
    if deployment.loader == "stock":
        return deployment
    needed = cache_bytes_for(architecture_in(deployment.folder, deployment.loader), *STATE_REQUESTS)
    return replace(deployment, cpu_cache_bytes=max(deployment.cpu_cache_bytes, needed))


def _describe_checkpoint(folder: Path, name: str, tp: int, extra_flags: list[str]) -> Deployment:
    # Only the cpu backend reads the target, and Gaudi 3's range is that of FP8 checkpoints made elsewhere.
    return Deployment(
        folder,
        name,
        "gaudi3",
        prepared=False,
        kv_cache="fp8" if declares_fp8_cache(folder) else "bf16",
        tp=tp,
        extra_flags=extra_flags,
        quantized_by=quant_method(folder),
        loader="fork" if family_in(folder) in LAUNCHERS else "stock",
    )
