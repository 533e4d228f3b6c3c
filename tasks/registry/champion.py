"""The version in production, as far as a candidate can be set beside it."""

import logging
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from kiln.core.bundle.manifest import Manifest, read_manifest
from kiln.core.bundle.output_folder import candidate_folder, holds_release, install
from kiln.core.disk.files import fingerprint
from kiln.core.disk.stored import load_results
from kiln.core.errors import InputError
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.recipe import is_packaged
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.identity import BundleId
from kiln.tasks.registry.stored_bundle import fetch_whole, stored_manifest
from kiln.tasks.registry.versions import find_version
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

SPEED_ARTIFACT = "evaluation/speed.json"


@dataclass(frozen=True)
class Champion:
    run: TrackedRun
    version: Any  # MLflow's
    manifest: Manifest | None  # None if neither the registry nor its run has it whole

    @property
    def number(self) -> int:
        return int(self.version.version)

    @cached_property
    def folder(self) -> Path | None:
        """A local folder with its bundle. None if its files are damaged."""
        self.run.progress(0, 0, "fetching the champion")
        return fetch_whole(self.run.home, self.version)

    def is_bundle(self, candidate: Manifest) -> bool:
        return BundleId.stored(self.version, self.manifest).has_same_files(BundleId.of(candidate))

    def other_source(self, candidate: Manifest) -> str | None:
        """What makes the candidate another model, if anything is known to."""
        if self.manifest is None or self.manifest.source.key == candidate.source.key:
            return None
        return "other weights" if self.manifest.source.loaded != candidate.source.loaded else "another tokenizer"

    def was_judged_on_own_text(self) -> bool:
        """Whether it passed on the user's data, by its tag or else its run's recipe. With neither, it may have."""
        if judged_on := self.version.tags.get(version_tags.JUDGED_ON):
            return bool(judged_on == "own")
        try:
            params = self.run.tracker.client.get_run(self._last_passed_in).data.params
        except MlflowException:
            return True
        sources = (params.get(f"benchmark.{key}", "null") for key in ("source", "fresh_source"))
        return any(source != "null" and not is_packaged(source) for source in sources)

    def speed(self) -> SpeedRecord | None:
        """Its speed when it last passed. None if that run's record is gone."""
        return speed_record(self.run.tracker.client, self._last_passed_in)

    @property
    def _last_passed_in(self) -> str:
        return str(self.version.tags.get(version_tags.RETESTED, self.version.run_id))


def speed_record(client: MlflowClient, run_id: str) -> SpeedRecord | None:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            return load_results(Path(client.download_artifacts(run_id, SPEED_ARTIFACT, scratch)), SpeedRecord)
        except (MlflowException, OSError, InputError):
            return None


def find_champion(run: TrackedRun, name: str) -> Champion | None:
    version = find_version(run.tracker.client, name)
    return Champion(run, version, stored_manifest(run.home, version)) if version else None


def install_if_champion(run: TrackedRun, name: str, output: Path) -> None:
    """Move the candidate beside the output into it, if that has since been approved, or has passed `kiln promote`."""
    beside = candidate_folder(output)
    with run.entry("in-use", fingerprint(str(output))).locked():
        champion = find_champion(run, name) if holds_release(output) and holds_release(beside) else None
        if champion and champion.is_bundle(read_manifest(beside)) and not champion.is_bundle(read_manifest(output)):
            log.info("The bundle in %s has become the champion, and moves to %s.", beside, output)
            install(beside, output)
