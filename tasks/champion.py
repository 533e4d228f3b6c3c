"""The version in production, as far as a candidate can be set beside it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException

from kiln.core.checkpoint.manifest import Manifest, read_manifest
from kiln.core.checkpoint.source import TOKENIZER_FILES
from kiln.core.errors import InputError
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.stored import load_results
from kiln.tasks.registry import fetch_version, find_version, is_whole
from kiln.tasks.run import current_run

SPEED_ARTIFACT = "evaluation/speed.json"
RETESTED_TAG = "kiln.retested_in"  # the run in which a version passed again, under other settings or loads
_VOCABULARY_FILES = tuple(name for name in TOKENIZER_FILES if "config" not in name and "template" not in name)


@dataclass(frozen=True)
class Champion:
    version: Any  # MLflow's
    folder: Path
    manifest: Manifest | None  # None if the registry's copy is damaged

    @property
    def number(self) -> int:
        return int(self.version.version)

    def why_not_a_rival(self, candidate: Manifest, backend: str) -> str | None:
        """Why it cannot be served here on the candidate's tokens."""
        if self.manifest is None:
            return "its copy in the registry is damaged"
        if backend == "hpu" and self.manifest.target != candidate.target:
            return f"it is made for {self.manifest.target}"
        if any(self.manifest.source.files.get(name) != candidate.source.files.get(name) for name in _VOCABULARY_FILES):
            return "it has another tokenizer"
        return None

    def shares_original(self, candidate: Manifest) -> bool:
        return self.manifest is not None and self.manifest.source.loaded == candidate.source.loaded

    def speed(self) -> SpeedRecord | None:
        """As it was when it last passed. None if that run's record is gone, or predates such records."""
        run_id = self.version.tags.get(RETESTED_TAG, self.version.run_id)
        with tempfile.TemporaryDirectory() as scratch:
            try:
                path = current_run().tracker.client.download_artifacts(run_id, SPEED_ARTIFACT, scratch)
                return load_results(Path(path), SpeedRecord)
            except (MlflowException, OSError, InputError):
                return None


def find_champion(name: str) -> Champion | None:
    run = current_run()
    if not (version := find_version(run.tracker.client, name)):
        return None
    run.progress(0, 0, "fetching the champion")
    folder = fetch_version(run.home, version)
    return Champion(version, folder, read_manifest(folder) if is_whole(folder) else None)
