"""Free disk: old versions in the registry, and old bundles, cache entries and logs under KILN_HOME."""

import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from kiln.core.checkpoint.manifest import read_manifest
from kiln.core.errors import InputError
from kiln.tasks.abandoned import runs_under_way
from kiln.tasks.cache import BASELINES, LOCK_SUFFIX
from kiln.tasks.home import Home
from kiln.tasks.promotion import predecessor
from kiln.tasks.registry import CHAMPION, all_versions, discard_copy, download_folder
from kiln.tasks.registry_lock import registry_lock
from kiln.tasks.rollback import standing_rollback
from kiln.tasks.tracking import mlflow_client


@dataclass
class Pruned:
    versions: list[str] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    local_bytes: int = 0  # of the paths
    kept: list[str] = field(default_factory=list)


def prune(home: Home, days: float, names: list[str], *, dry_run: bool) -> Pruned:
    """Versions go only from the models in `names`, since a registry may be shared."""
    if runs_under_way(home):
        raise InputError(f"A run is under way in {home.root}, and may need any of its files. Prune when it has ended.")
    client, cutoff, pruned = mlflow_client(home), time.time() - days * 86_400, Pruned()
    models = {model.name: model for model in client.search_registered_models(max_results=1000)}
    for name in set(names) - models.keys():
        raise InputError(f"The model registry has no {name}. It holds: {', '.join(models) or 'nothing'}.")
    kept = [version for name in models for version in _protected(client, name)]
    pruned.kept = [f"{version.name}/{version.version}" for version in kept]
    for name in names:
        with registry_lock(client, name):  # or a rollback could choose a version as it goes
            safe = {version.version for version in _protected(client, name)}
            old = [
                version
                for version in all_versions(client, name)
                if version.version not in safe
                and version.creation_timestamp < 1000 * cutoff
                and "kiln.build_key" in version.tags
            ]
            copies = {_logged_model(client, version) for version in old}
            for version in () if dry_run else old:
                client.delete_model_version(name, version.version)
        # A version that MLflow has copied to another model shares its files.
        shared = {_logged_model(client, version) for other in models for version in all_versions(client, other)}
        for model_id in () if dry_run else copies - shared - {None}:
            discard_copy(client, str(model_id))
        pruned.versions += [f"{name}/{version.version}" for version in old]

    builds, downloads = {v.tags.get("kiln.build_key") for v in kept}, {download_folder(home, v) for v in kept}
    for path in _local_paths(home):
        if path.lstat().st_mtime < cutoff and path not in downloads and not _is_one_of(path, builds):
            if path.suffix != LOCK_SUFFIX:  # a lock file goes too, but is no entry
                pruned.paths.append(path)
            pruned.local_bytes += sum(file.lstat().st_size for file in (path, *path.rglob("*")) if file.is_file())
            if not dry_run:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return pruned


def _protected(client: MlflowClient, name: str) -> list[Any]:
    """Every version with an alias, the champion's predecessor, and one whose rollback holds recalibration."""
    aliases = client.get_registered_model(name).aliases
    versions = {alias: client.get_model_version(name, number) for alias, number in aliases.items()}
    earlier = predecessor(client, versions[CHAMPION]) if CHAMPION in versions else None
    every = (*versions.values(), earlier, standing_rollback(client, name))
    return list({version.version: version for version in every if version}.values())


def _logged_model(client: MlflowClient, version: Any) -> str | None:
    """The id of the model whose files it has."""
    location = client.get_model_version_download_uri(version.name, version.version)
    return found[1] if (found := re.search(r"/(m-[0-9a-f]{32})\b", location)) else None


def _local_paths(home: Home) -> Iterator[Path]:
    """A cache entry's time is that of its last use."""
    yield from sorted(home.bundles.glob("*"))
    yield from sorted(path for path in home.logs.glob("*") if path.is_dir())
    yield from sorted(path for path in home.cache.glob("*/*") if path.parent.name != BASELINES)


def _is_one_of(path: Path, builds: set[str | None]) -> bool:
    try:
        return read_manifest(path).build_key in builds
    except (InputError, OSError):
        return False
