"""Stage `bundle`: take up a bundle that another run, perhaps on another host, has prepared."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.core.calibration.datasets.sources import resolve_source
from kiln.core.checkpoint.manifest import Manifest, read_manifest
from kiln.core.errors import InputError
from kiln.core.files import atomic_folder, fingerprint
from kiln.core.recipe import Data, Recipe, changed, default_name
from kiln.tasks.checkpoint import Model
from kiln.tasks.home import open_home
from kiln.tasks.registry import fetch_bundle
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    folder: Path
    manifest: Manifest
    registered_as: str | None

    def settle(self, recipe: Recipe) -> Recipe:
        """With the manifest's word on all that made the bundle."""
        manifest = self.manifest
        values: dict[str, Any] = {
            f"{section}.{key}": value
            for section in ("data", "quantization")
            for key, value in manifest.recipe.get(section, {}).items()
        }
        layout = manifest.launch.model_dump(exclude={"kv_cache"}, exclude_none=True)
        values |= {f"serving.{key}": value for key, value in layout.items()}
        name = recipe.name or self.registered_as or default_name(str(manifest.source.model), manifest.target)
        values |= {"target": manifest.target, "name": name, "output": None}
        values |= {"hand_over": None, "workers": 1, "measure.recordings": None, "measure.device": "cpu"}
        values |= {"until": "gate" if recipe.until == "gate" else None, "data.log_example": False}
        if recipe.model == manifest.source.model:
            values["revision"] = manifest.source.revision
        try:  # drawn again only so that its rows stay out of the held-out samples
            resolve_source(values.get("data.source", recipe.data.source))
        except InputError:
            log.warning("The calibration data is not on this host, so held-out samples are not checked against it.")
            values |= {"data.source": Data().source, "data.column": None, "data.samples": 1}
        return changed(recipe, values)


def find_prepared(bundle: str) -> Prepared:
    name, folder = fetch_bundle(open_home(), bundle) if bundle.startswith("models:") else (None, Path(bundle))
    folder = folder.expanduser().resolve()
    return Prepared(folder, read_manifest(folder), name)


@stage("bundle")
def take_bundle(prepared: Prepared, model: Model) -> Path:
    """The gate writes its verdict into the manifest, so a version in the registry is judged as a copy."""
    run, folder, source = current_run(), prepared.folder, prepared.manifest.source
    if other := source.first_difference(model.digests):
        raise InputError(
            f"The bundle was not made from {model.checkpoint.folder}: {other} differs. "
            f"Name its original, {source.model}, with --model."
        )
    if prepared.registered_as:
        folder = run.home.bundles / f"{prepared.registered_as}-{prepared.manifest.build_key[:12]}-judged"
    run.resources.enter_context(run.entry("in-use", fingerprint(str(folder))).locked())
    if prepared.registered_as:
        with atomic_folder(folder) as scratch:
            shutil.copytree(prepared.folder, scratch, copy_function=_link_or_copy, dirs_exist_ok=True)
    run.tracker.tags({"kiln.bundle": str(folder)})
    return folder


def _link_or_copy(source: str, destination: str) -> None:
    """Links are safe: Kiln replaces files, and never writes into one."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)
