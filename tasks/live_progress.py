"""A stage's progress as a bar on its run's page in Prefect."""

import time
from contextlib import suppress
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from kiln.core.table import as_text

INTERVAL_S = 2.0  # a stage that is done sooner gets no bar


class LiveProgress:
    def __init__(self, stage: str) -> None:
        self._stage, self._shown_at = stage, time.monotonic()
        self._artifact: Any = None

    def show(self, done: int, total: int, unit: str) -> None:
        """A step of unknown length is shown at once, since no other call may follow for minutes."""
        if time.monotonic() - self._shown_at >= INTERVAL_S or (not total and self._stage == "benchmark"):
            self._send(100 * done / total if total else 0, f"{done} of {total} {unit}" if total else unit)

    def finish(self) -> None:
        if self._artifact:
            self._send(100, "done")

    def _send(self, percent: float, detail: str) -> None:
        text, percent = f"{self._stage}: {as_text(detail)}", round(min(percent, 100.0), 1)
        with suppress(Exception):  # a bar is not worth a run
            if self._artifact:
                update_progress_artifact(self._artifact, percent, text)
            else:
                self._artifact = create_progress_artifact(percent, description=text)
        self._shown_at = time.monotonic()
