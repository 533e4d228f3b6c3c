"""Copy a bundle into the registry, as a logged model: whole or not at all, and its weights only once."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient

from kiln.core.bundle.manifest import MANIFEST, Manifest, read_manifest
from kiln.core.disk.home import Home
from kiln.core.errors import KilnError
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.leftover_copies import (
    claim,
    claims,
    copies_in_use,
    delete_copy,
    discard_leftovers,
    is_left_over,
)
from kiln.tasks.registry.search import all_copies, all_versions
from kiln.tasks.registry.stored_bundle import (
    DAMAGED_TAG,
    OWN_MANIFESTS,
    SIZES_TAG,
    StoredBundle,
    folder_sizes,
    is_whole,
    own_manifest,
    sizes_key,
)
from kiln.tasks.runtime.artifact_store import ArtifactStore, local_folder, transfer_limits
from kiln.tasks.runtime.tracking import DATABASES, Tracker, experiment_name, mlflow_client
from kiln.tasks.servers.mlflow_server import artifact_root, as_seen_from


def copy_to_registry(tracker: Tracker, name: str, bundle: Path, tags: dict[str, str]) -> str:
    """Copy a bundle into the registry, and return the logged model's id, for a version of this very run."""
    client, manifest = tracker.client, read_manifest(bundle)
    unfinished = all_copies(client, tracker.experiment_id, "status != 'READY'")
    discard_leftovers(client, [copy for copy in unfinished if is_left_over(tracker.home, client, copy)])
    earlier = _find_same_files(tracker, name, manifest, tags.get(version_tags.BUILD))
    if earlier and earlier.copy and not earlier.store.folder:
        return _share(tracker, earlier, bundle)

    sizes = {file: size for file, size in folder_sizes(bundle).items() if not file.startswith(OWN_MANIFESTS)}
    tags = tags | {SIZES_TAG: sizes_key(manifest, sizes)} | claim(tracker.run_id)
    copy = client.create_logged_model(tracker.experiment_id, name, source_run_id=tracker.run_id, tags=tags)
    try:
        store = ArtifactStore(client, copy.artifact_location)
        # People may write into a bundle in a folder of their own, which must not change a version.
        is_kilns = bundle.resolve().is_relative_to(tracker.home.bundles.resolve())
        linkable = [folder for folder in (earlier and earlier.store.folder, is_kilns and bundle) if folder]
        for file in sorted(sizes, key=MANIFEST.__eq__):  # the manifest last
            is_weights = file in manifest.files and file.endswith(".safetensors")  # people edit some of the others
            if not (is_weights and any(_link(folder, store, file) for folder in linkable)):
                store.upload(bundle / file, file)
            client.set_logged_model_tags(copy.model_id, claim(tracker.run_id))
        if not store.folder:
            _upload_own_manifest(store, bundle, tracker.run_id)
        if not (is_whole(store.folder) if store.folder else sizes.items() <= store.sizes().items()):
            raise KilnError(f"The copy of {bundle} did not arrive whole at {store.place}. Check both, and try again.")
        client.finalize_logged_model(copy.model_id, "READY")
    except BaseException:
        with suppress(Exception), transfer_limits(0):  # or it goes with the next copy or prune
            delete_copy(client, copy)
        raise
    return str(copy.model_id)


def discard_copy(client: MlflowClient, model_id: str) -> None:
    """Delete a copy of which this run will make no version, unless a version has it or another run claims it."""
    copy = client.get_logged_model(model_id)
    if len(claims(copy)) == 1 and model_id not in copies_in_use(client):
        delete_copy(client, copy)


def is_on_the_disk_of(home: Home) -> bool:
    """Whether the registry's copy of a bundle lies on the disk of KILN_HOME."""
    client = mlflow_client(home)
    if experiment := client.get_experiment_by_name(experiment_name()):
        folder = local_folder(as_seen_from(client.tracking_uri, experiment.artifact_location))
    else:
        folder = local_folder(artifact_root(home)) if client.tracking_uri.startswith(DATABASES) else None
    nearest = folder and next(path for path in (folder, *folder.absolute().parents) if os.access(path, os.F_OK))
    return bool(nearest and nearest.stat().st_dev == home.root.stat().st_dev)


def _find_same_files(tracker: Tracker, name: str, manifest: Manifest, build: str | None) -> StoredBundle | None:
    """The newest version of this build, if it has the same files and they are whole."""
    same = [one for one in all_versions(tracker.client, name) if build and one.tags.get(version_tags.BUILD) == build]
    earlier = StoredBundle(tracker.client, same[-1]) if same else None
    if not (earlier and earlier.copy and earlier.copy.experiment_id == tracker.experiment_id):
        return None
    if not (earlier.manifest and earlier.manifest.files == manifest.files):
        return None
    if earlier.store.folder:
        return earlier if is_whole(earlier.store.folder) else None
    return (
        earlier if earlier.tag(SIZES_TAG) and earlier.tag(DAMAGED_TAG) != "true" and earlier.is_listed_whole() else None
    )


def _link(folder: Path, store: ArtifactStore, name: str) -> bool:
    """Hard-link a file, if the file system can. That is safe: Kiln replaces files, and never writes into one."""
    if not store.folder:
        return False
    try:
        (store.folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.link(folder / name, store.folder / name)
    except OSError:
        return False
    return True


def _share(tracker: Tracker, earlier: StoredBundle, bundle: Path) -> str:
    """Use an earlier remote copy again. Its manifest.json, which MLflow's download gives, keeps the first verdict."""
    assert earlier.copy
    tracker.client.set_logged_model_tags(earlier.copy.model_id, claim(tracker.run_id))
    _upload_own_manifest(earlier.store, bundle, tracker.run_id)
    if (common := earlier.manifest_in(MANIFEST)) and not common.verification:
        earlier.store.upload(bundle / MANIFEST, MANIFEST)
    return str(earlier.copy.model_id)


def _upload_own_manifest(store: ArtifactStore, bundle: Path, run_id: str) -> None:
    name = own_manifest(run_id)
    with tempfile.TemporaryDirectory() as scratch:
        store.upload(shutil.copyfile(bundle / MANIFEST, Path(scratch) / Path(name).name), name)
    if store.sizes(OWN_MANIFESTS.rstrip("/")).get(name) != (bundle / MANIFEST).stat().st_size:
        raise KilnError(f"The manifest did not arrive whole at {store.place}. Check the store, and try again.")
