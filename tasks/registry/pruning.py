"""Free disk: old versions in the registry, and old bundles, cache entries and logs under KILN_HOME."""

import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from kiln.core.bundle.manifest import read_manifest
from kiln.core.disk.cache import BASELINES, LOCK_SUFFIX
from kiln.core.disk.home import Home
from kiln.core.disk.in_use import is_in_use
from kiln.core.errors import InputError
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.holds import keep_hold, standing_rollback
from kiln.tasks.registry.leftover_copies import discard_leftovers, is_left_over
from kiln.tasks.registry.lock import registry_lock
from kiln.tasks.registry.promotion import predecessor
from kiln.tasks.registry.search import all_copies, all_models, all_versions, copy_id, find_copy, versions_of_all
from kiln.tasks.registry.stored_bundle import download_folder
from kiln.tasks.registry.versions import CHAMPION, no_such
from kiln.tasks.runtime.abandoned import runs_under_way
from kiln.tasks.runtime.artifact_store import local_folder
from kiln.tasks.runtime.tracking import experiment_name, mlflow_client
from kiln.tasks.servers.mlflow_server import database_uri


@dataclass
class Pruned:
    versions: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)  # in MLflow, that no version had
    paths: list[Path] = field(default_factory=list)
    local_bytes: int = 0  # of the paths
    kept: list[str] = field(default_factory=list)
    in_use: list[str] = field(default_factory=list)  # versions and paths that would have gone


def prune(home: Home, days: float, names: list[str], *, dry_run: bool) -> Pruned:
    """Delete what is older than `days`. Versions go only from the models in `names`: a registry may be shared."""
    if runs_under_way(home):
        raise InputError(f"A run is under way in {home.root}, and may need any of its files. Prune when it has ended.")
    client = mlflow_client(home)
    if names and (unknown := set(names) - {model.name for model in all_models(client)}):
        raise no_such(client, min(unknown))
    pruner, versions = _Pruner(home, client, time.time() - days * 86_400, dry_run), versions_of_all(client)
    ours = sorted({version.name for version in versions if version_tags.BUILD in version.tags} | set(names))
    kept = [version for name in ours for version in _protected(client, name)]
    pruner.pruned.kept = [_label(version) for version in kept]
    pruner.prune_leftovers({copy_id(client, version) for version in versions}, names)
    pruner.prune_copies_of([version for name in dict.fromkeys(names) for version in pruner.prune_versions(name)])
    pruner.prune_home(kept)
    return pruner.pruned


@dataclass
class _Pruner:
    home: Home
    client: MlflowClient
    cutoff: float
    dry_run: bool
    pruned: Pruned = field(default_factory=Pruned)

    def prune_versions(self, name: str) -> Iterator[tuple[str | None, str]]:
        """Delete a model's old versions, and yield the copy and the run of each."""
        client = self.client
        # Or a rollback could choose a version as it goes.
        with nullcontext() if self.dry_run else registry_lock(client, name) as lock:
            safe = {version.version for version in _protected(client, name)}
            for version in all_versions(client, name):
                if version.version in safe or version_tags.BUILD not in version.tags or not self._is_old(version):
                    continue
                stored = local_folder(client.get_model_version_download_uri(name, version.version))
                if self._is_held(_label(version), stored, download_folder(self.home, version)):
                    continue
                yield copy_id(client, version), version.run_id
                if lock:
                    keep_hold(client, version)
                    lock.confirm()
                    client.delete_model_version(name, version.version)
                self.pruned.versions.append(_label(version))

    def prune_copies_of(self, gone: list[tuple[str | None, str]]) -> None:
        if not self.dry_run:
            copies = filter(None, (find_copy(self.client, model_id) for model_id in dict(gone)))
            done = {run_id for _, run_id in gone}
            free = [copy for copy in copies if is_left_over(self.home, self.client, copy, done)]
            discard_leftovers(self.client, free)

    def prune_leftovers(self, used: set[str | None], names: list[str]) -> None:
        """Delete unused copies: unfinished ones at any age. In a shared registry, a whole one may be meant to stay."""
        client, is_own_registry = self.client, self.client.tracking_uri == database_uri(self.home)
        experiment = client.get_experiment_by_name(experiment_name())
        free = [
            copy
            for copy in (all_copies(client, experiment.experiment_id) if experiment else ())
            if copy.model_id not in used
            and (copy.status != "READY" or (self._is_old(copy) and (is_own_registry or copy.name in names)))
            and is_left_over(self.home, client, copy)
            and not self._is_held(copy.model_id, local_folder(copy.artifact_location))
        ]
        self.pruned.copies = [copy.model_id for copy in (free if self.dry_run else discard_leftovers(client, free))]

    def prune_home(self, kept: list[Any]) -> None:
        builds = {version.tags.get(version_tags.BUILD) for version in kept}
        downloads = {download_folder(self.home, version) for version in kept}
        for path in _local_paths(self.home):
            if path.lstat().st_mtime >= self.cutoff or path in downloads or _is_one_of(path, builds):
                continue
            inside = [path, *path.rglob("*")]
            if self._is_held(str(path), *filter(Path.is_dir, inside)):
                continue
            if path.suffix != LOCK_SUFFIX:  # a lock file goes too, but is no entry
                self.pruned.paths.append(path)
            self.pruned.local_bytes += sum(file.lstat().st_size for file in inside if file.is_file())
            if not self.dry_run:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def _is_old(self, record: Any) -> bool:
        return bool(record.creation_timestamp < 1000 * self.cutoff)

    def _is_held(self, label: str, *folders: Path | None) -> bool:
        is_held = any(map(is_in_use, filter(None, folders)))
        if is_held:
            self.pruned.in_use.append(label)
        return is_held


def _label(version: Any) -> str:
    return f"{version.name}/{version.version}"


def _protected(client: MlflowClient, name: str) -> list[Any]:
    """Every version with an alias, the champion's predecessor, and one whose rollback holds recalibration."""
    aliases = client.get_registered_model(name).aliases
    versions = {alias: client.get_model_version(name, number) for alias, number in aliases.items()}
    earlier = predecessor(client, versions[CHAMPION]) if CHAMPION in versions else None
    every = (*versions.values(), earlier, standing_rollback(client, name))
    return list({version.version: version for version in every if version}.values())


def _local_paths(home: Home) -> Iterator[Path]:
    """The bundles, logs and cache entries under KILN_HOME. An entry's time is that of its last use."""
    yield from sorted(home.bundles.glob("*"))
    yield from sorted(path for path in home.logs.glob("*") if path.is_dir())
    yield from sorted(path for path in home.cache.glob("*/*") if path.parent.name != BASELINES)


def _is_one_of(path: Path, builds: set[str | None]) -> bool:
    try:
        return read_manifest(path).build_key in builds
    except (InputError, OSError):
        return False
