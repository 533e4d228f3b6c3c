"""Whoever watches a run's stages. The terminal sets itself here; by default nobody listens."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class StageRecord:
    seconds: float
    cached: bool


class Listener:
    def stage_started(self, name: str) -> None:
        """Stages run one after another."""

    def progress(self, done: float, total: int, unit: str) -> None:
        """A total of 0 means that the end is not known."""

    def stage_ended(self, name: str, record: StageRecord | None) -> None:
        """`record` is None if the stage failed."""


_NOBODY = Listener()
LISTENER: ContextVar[Listener] = ContextVar("listener", default=_NOBODY)
