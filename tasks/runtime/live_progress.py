"""A stage's progress as a bar on its run's page in Prefect."""

import threading
import time
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from prefect.artifacts import create_progress_artifact, update_progress_artifact

from kiln.core.progress import Pace
from kiln.core.table import as_text

INTERVAL_S = 2.0  # a stage that is done sooner gets no bar
PATIENCE_S = 2.0  # for the last update


class LiveProgress:
    """One stage's bar. Updates leave from another thread, since Prefect's client tries a dead server for a minute."""

    def __init__(self, stage: str) -> None:
        self._stage, self._shown_at, self._pace = stage, time.monotonic(), Pace()
        self._artifact: Any = None
        self._lock = threading.Lock()
        self._newest: tuple[float, str] | None = None  # not yet sent
        self._sender: threading.Thread | None = None
        self._is_shown = False

    def show(self, done: float, total: int, unit: str) -> None:
        """Update the bar. A step of unknown length is shown at once, since no other call may follow for minutes."""
        detail = self._pace.describe(done, total, unit)
        if time.monotonic() - self._shown_at >= INTERVAL_S or (not total and self._stage == "benchmark"):
            self._post(100 * done / total if total else 0, detail)

    def finish(self) -> None:
        if self._is_shown:
            self._post(100, "done").join(PATIENCE_S)

    def _post(self, percent: float, detail: str) -> threading.Thread:
        self._shown_at, self._is_shown = time.monotonic(), True
        with self._lock:
            self._newest = round(min(percent, 100.0), 1), f"{self._stage}: {as_text(detail)}"
            if not self._sender:  # the context tells Prefect whose bar it is
                self._sender = threading.Thread(target=copy_context().run, args=(self._send,), daemon=True)
                self._sender.start()
            return self._sender

    def _take(self) -> tuple[float, str] | None:
        with self._lock:
            newest, self._newest = self._newest, None
            if not newest:
                self._sender = None
            return newest

    def _send(self) -> None:
        for percent, text in iter(self._take, None):
            with suppress(Exception):  # a bar is not worth a run
                if self._artifact:
                    update_progress_artifact(self._artifact, percent, text)
                else:
                    self._artifact = create_progress_artifact(percent, description=text)
