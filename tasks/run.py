"""What the stages of one flow run share: the MLflow run, the cache, and whatever must be stopped at the end."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from prefect.logging.handlers import APILogHandler
from prefect.runtime import flow_run

from kiln.core.errors import KilnError
from kiln.core.recipe import Recipe, model_slug
from kiln.serving.environment import set_library_defaults
from kiln.tasks.addresses import without_secrets
from kiln.tasks.cache import KILN_VERSION, Entry, cache_entry
from kiln.tasks.home import Home, open_home
from kiln.tasks.listener import LISTENER, StageRecord
from kiln.tasks.tracking import Tracker

log = logging.getLogger(__name__)


@dataclass
class Run:
    home: Home
    tracker: Tracker
    resources: ExitStack  # closed when the run ends, however it ends
    stages: dict[str, StageRecord] = field(default_factory=dict)
    cached: bool = False  # set by a stage that reused all its work

    @property
    def logs(self) -> Path:
        return self.home.logs / self.tracker.run_id

    def entry(self, kind: str, key: str) -> Entry:
        return cache_entry(self.home.cache, kind, key)

    def progress(self, done: int, total: int, unit: str) -> None:
        LISTENER.get().progress(done, total, unit)


_CURRENT: ContextVar[Run] = ContextVar("run")


def current_run() -> Run:
    return _CURRENT.get()


@contextmanager
def tracked_run(recipe: Recipe) -> Iterator[Run]:
    """Use inside a flow. Any way out but a return, Ctrl-C and cancellation too, marks the MLflow run failed."""
    set_library_defaults()
    home = open_home()
    tags = {"kiln.version": KILN_VERSION, "kiln.flow": str(flow_run.flow_name), "prefect.flow_run_id": flow_run.id}
    tracker = Tracker(home, f"{recipe.name or model_slug(recipe.model)} {flow_run.name}", tags)
    try:
        with ExitStack() as resources, _logs_sent_to_prefect():
            tracker.params(recipe.flat())
            run = Run(home, tracker, resources)
            resources.callback(_CURRENT.reset, _CURRENT.set(run))
            yield run
    except BaseException as error:
        _mark_failed(tracker, error)
        raise
    tracker.finish("FINISHED")


def _mark_failed(tracker: Tracker, error: BaseException) -> None:
    cause = str(error) if isinstance(error, KilnError) else repr(error)
    try:
        tracker.tags({"kiln.error": without_secrets(cause) if isinstance(error, Exception) else "Interrupted."})
        tracker.finish("FAILED")
    except Exception:  # must not hide the run's own error
        log.warning("MLflow could not be told that run %s failed.", tracker.run_id)


@contextmanager
def _logs_sent_to_prefect() -> Iterator[None]:
    logger, handler = logging.getLogger("kiln"), APILogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
