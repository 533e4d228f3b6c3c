"""How to serve a folder: a bundle says so in its manifest, and a plain checkpoint gets defaults."""

from pathlib import Path

from kiln.core.checkpoint.architecture import Architecture
from kiln.core.checkpoint.manifest import damaged_files, describe_problems, is_bundle, read_manifest
from kiln.core.checkpoint.source import read_json_object
from kiln.core.errors import KilnError
from kiln.serving.launch import Deployment


def describe_model(folder: Path, name: str, tp: int | None, extra_flags: list[str], *, check_files: bool) -> Deployment:
    if not is_bundle(folder):
        # Only the cpu backend reads the target, and Gaudi 3's range is that of FP8 checkpoints made elsewhere.
        return Deployment(folder, name, "gaudi3", prepared=False, tp=tp or 1, extra_flags=extra_flags)
    manifest = read_manifest(folder)
    if check_files and (problems := damaged_files(folder, manifest, served_only=True)):
        raise KilnError(describe_problems(folder, problems))
    settings = manifest.launch
    if tp and tp != settings.tp:
        config = read_json_object(folder / "config.json")
        config.pop("quantization_config", None)
        Architecture(config).check_parallel_size(tp, settings.expert_parallel)
    return Deployment(
        folder,
        name,
        manifest.target,
        prepared=True,
        kv_cache=settings.kv_cache,
        tp=tp or settings.tp,
        pp=settings.pp,
        expert_parallel=settings.expert_parallel,
        rank_files=settings.rank_files and tp in (None, settings.tp),
        extra_flags=extra_flags,
    )
