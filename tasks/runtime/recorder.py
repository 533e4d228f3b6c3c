"""Where stages record what they find. This one drops it all; `tracking.Tracker` sends it to MLflow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Recorder:
    is_recording = False  # so that work which only feeds the record can be spared
    experiment_id: str | None = None
    run_id: str | None = None

    def tags(self, values: Mapping[str, Any]) -> None:
        """Record tags. Values that are not text are recorded as JSON."""

    def describe(self, markdown: str) -> None:
        """Add a paragraph to the run's description."""

    def metrics(self, values: Mapping[str, float]) -> None:
        self.series({key: {0: value} for key, value in values.items()})

    def series(self, values: Mapping[str, Mapping[int, float]]) -> None:
        """Record metrics, as key -> step -> value."""

    def dataset(self, purpose: str, source: str, digest: str, profile: Mapping[str, int]) -> None:
        """Record where an input came from and how much of it was used, but none of its text."""

    def artifact(self, path: Path, folder: str | None = None) -> None:
        """Record a file in `folder`, or a folder's contents."""

    def text(self, name: str, text: str) -> None:
        """Record an artifact of plain text."""

    def json(self, name: str, document: Mapping[str, Any]) -> None:
        """Record an artifact of JSON."""

    def table(self, name: str, columns: Mapping[str, list[Any]]) -> None:
        """Record an artifact that MLflow shows as a table."""

    def earlier_artifact(self, tag: str, value: str, name: str, into: Path) -> Path | None:
        """Download that artifact of the latest run with this tag, if there is one."""
        return None
