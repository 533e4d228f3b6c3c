"""A version's files in the registry: whether they are whole, and a local folder that holds them."""

import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.core.bundle.manifest import CARD, MANIFEST, Manifest, damaged_files, read_manifest
from kiln.core.disk.cache import Entry
from kiln.core.disk.files import atomic_folder, fingerprint
from kiln.core.disk.home import Home
from kiln.core.disk.in_use import held_in_use
from kiln.core.errors import InputError, KilnError
from kiln.tasks.registry.search import copy_id, find_copy
from kiln.tasks.runtime.artifact_store import ArtifactStore
from kiln.tasks.runtime.shared_disk import is_on_another_host
from kiln.tasks.runtime.tracking import mlflow_client

# Of a remote copy, whose files are not hashed where they lie: a hash of their sizes, and what a fetch has found.
SIZES_TAG, DAMAGED_TAG = "kiln.sizes", "kiln.damaged"
OWN_MANIFESTS = "manifests/"


class _Damaged(KilnError):
    pass


def own_manifest(run_id: str) -> str:
    """Where a version keeps its own verdict in a remote copy that it shares. As .json it would be a stray file."""
    return f"{OWN_MANIFESTS}{run_id}.txt"


def sizes_key(manifest: Manifest, sizes: Mapping[str, int]) -> str:
    return fingerprint({name: sizes.get(name) for name in manifest.files if name != CARD})


def folder_sizes(folder: Path) -> dict[str, int]:
    return {path.relative_to(folder).as_posix(): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def is_whole(folder: Path) -> bool:
    try:
        return not damaged_files(folder, read_manifest(folder))
    except InputError:
        return False


class StoredBundle:
    """A version's files in its store. A store that does not answer raises: that says nothing against the files."""

    def __init__(self, client: MlflowClient, version: Any) -> None:
        self.client, self.version = client, version
        self.store = ArtifactStore(client, client.get_model_version_download_uri(version.name, version.version))

    @cached_property
    def copy(self) -> Any | None:
        return find_copy(self.client, copy_id(self.client, self.version))

    @cached_property
    def sizes(self) -> dict[str, int]:
        return self.store.sizes()

    @cached_property
    def manifest_name(self) -> str:
        return own if (own := own_manifest(self.version.run_id)) in self.sizes else MANIFEST

    @cached_property
    def manifest(self) -> Manifest | None:
        return self.manifest_in(self.manifest_name)

    def manifest_in(self, name: str) -> Manifest | None:
        return _fetch_manifest(self.store, name, self.sizes[name]) if name in self.sizes else None

    def folder(self) -> Path | None:
        """The files' folder on this host. None for a remote store."""
        folder = self.store.folder
        if folder and self.copy and is_on_another_host(self.client, self.copy.experiment_id):
            raise InputError(
                f"Version {self.version.version} of {self.version.name} lies in {folder} on another host. Mount that "
                "folder here, or release it through an MLflow server that serves artifacts, in a new experiment."
            )
        return folder

    def tag(self, name: str) -> str | None:
        return self.copy.tags.get(name) if self.copy else None

    def is_listed_whole(self) -> bool:
        """Whether all files are there at their sizes, which a remote store tells without sending the weights."""
        if not (self.manifest and self.manifest.files.keys() <= {CARD, *self.sizes} and self.manifest_in(MANIFEST)):
            return False
        return self.tag(SIZES_TAG) in (None, sizes_key(self.manifest, self.sizes))

    def download(self, folder: Path) -> None:
        """Download the files. They replace `folder` only if every hash is right."""
        with atomic_folder(folder) as scratch, held_in_use(scratch):
            if not self.is_listed_whole():
                raise _Damaged("files are missing or cut short")
            for name, size in self.sizes.items():
                if not name.startswith(OWN_MANIFESTS):
                    self.store.download(name, size, scratch)
            with tempfile.TemporaryDirectory(dir=scratch) as aside:
                self.store.download(self.manifest_name, 0, Path(aside)).replace(scratch / MANIFEST)
            problems = damaged_files(scratch, read_manifest(scratch))
            if self.copy and bool(problems) != (self.tag(DAMAGED_TAG) == "true"):
                with suppress(MlflowException):  # a host that only serves may have no right to write
                    self.client.set_logged_model_tags(self.copy.model_id, {DAMAGED_TAG: str(bool(problems)).lower()})
            if problems:
                raise _Damaged(problems[0])


def is_stored_whole(home: Home, version: Any, *, hashed: bool = False) -> bool:
    """Whether the registry's own files are whole. Remote ones go by their sizes, and with `hashed` are also fetched."""
    stored = StoredBundle(mlflow_client(home), version)
    if folder := stored.folder():
        return is_whole(folder)
    if stored.tag(DAMAGED_TAG) == "true" or not (stored.is_listed_whole() and stored.manifest):
        return False
    if stored.tag(SIZES_TAG):
        return not hashed or fetch_whole(home, version) is not None
    fetched = fetch_whole(home, version)  # no sizes were recorded, so only whole files can tell them
    due = fetched and sizes_key(stored.manifest, folder_sizes(fetched))
    return due == sizes_key(stored.manifest, stored.sizes)


def stored_manifest(home: Home, version: Any) -> Manifest | None:
    """A version's manifest, from its store or else from the run that made it. No weights are fetched."""
    client = mlflow_client(home)
    if manifest := StoredBundle(client, version).manifest:
        return manifest
    try:
        artifacts = ArtifactStore(client, client.get_run(version.run_id).info.artifact_uri)
    except MlflowException:
        return None
    sizes = artifacts.sizes()
    return _fetch_manifest(artifacts, MANIFEST, sizes[MANIFEST]) if MANIFEST in sizes else None


def _fetch_manifest(store: ArtifactStore, name: str, size: int) -> Manifest | None:
    with tempfile.TemporaryDirectory() as scratch:
        store.download(name, size, Path(scratch)).replace(Path(scratch) / MANIFEST)
        try:
            manifest = read_manifest(Path(scratch))
        except InputError:
            return None
    return manifest if manifest.checksum == manifest.own_checksum() else None


def fetch_whole(home: Home, version: Any) -> Path | None:
    """A folder whose hashes have just been checked, once. None if the registry's files are damaged."""
    stored = StoredBundle(mlflow_client(home), version)
    if folder := stored.folder():
        return folder if is_whole(folder) else None
    try:
        return _downloaded(home, stored)
    except _Damaged:
        return None


def fetch_version(home: Home, version: Any) -> Path:
    """A local folder with a version's files. A download is checked; a local store is left to its reader."""
    stored = StoredBundle(mlflow_client(home), version)
    return stored.folder() or _downloaded(home, stored)


def _downloaded(home: Home, stored: StoredBundle) -> Path:
    entry, version = Entry(download_folder(home, stored.version)), stored.version
    with entry.locked():
        try:
            if not is_whole(entry.folder):
                stored.download(entry.folder)
        except _Damaged as problem:
            raise _Damaged(
                f"Version {version.version} of {version.name} is damaged in the registry, at {stored.store.place}: "
                f"{problem}. Release it again, or use another version."
            ) from None
        entry.folder.touch()  # pruning goes by the last use
    return entry.folder


def download_folder(home: Home, version: Any) -> Path:
    return home.cache / "registry" / re.sub(r"\W+", "-", f"{version.run_id}-{version.version}")
