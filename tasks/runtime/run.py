"""What the stages of one flow run share: the MLflow run, the cache, and whatever must be stopped at the end."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from prefect.artifacts import create_link_artifact
from prefect.runtime import flow_run

from kiln.core.checkpoint.source import model_label
from kiln.core.disk.cache import KILN_VERSION, Entry, cache_entry
from kiln.core.disk.home import Home, open_home
from kiln.core.errors import KilnError, is_interruption
from kiln.core.host.isolation import die_with_parent
from kiln.core.recipe import Recipe, model_slug
from kiln.core.secrets import without_secrets
from kiln.serving.environment import set_library_defaults
from kiln.tasks.runtime.abandoned import close_abandoned, marked_as_running
from kiln.tasks.runtime.listener import LISTENER, StageRecord
from kiln.tasks.runtime.live_progress import LiveProgress
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.permissions import is_from_a_deployment
from kiln.tasks.runtime.recordable import logs_sent_to_prefect, recordable_errors
from kiln.tasks.runtime.tracking import Tracker
from kiln.tasks.servers.addresses import lasting_addresses
from kiln.tasks.servers.prefect_patience import outlast_restarts

log = logging.getLogger(__name__)


@dataclass
class Run:
    home: Home
    tracker: Tracker
    resources: ExitStack  # closed when the run ends, however it ends
    stages: dict[str, StageRecord] = field(default_factory=dict)
    cached: bool = False  # set by a stage that reused all its work
    mlflow_page: str | None = None
    bar: LiveProgress | None = None  # of the stage that is running

    @property
    def logs(self) -> Path:
        return self.home.logs / self.tracker.run_id

    def entry(self, kind: str, key: str) -> Entry:
        return cache_entry(self.home.cache, kind, key)

    def progress(self, done: int, total: int, unit: str) -> None:
        LISTENER.get().progress(done, total, unit)
        if self.bar:
            self.bar.show(done, total, unit)


_CURRENT: ContextVar[Run] = ContextVar("run")


def current_run() -> Run:
    return _CURRENT.get()


@contextmanager
def tracked_run(recipe: Recipe) -> Iterator[Run]:
    """Use inside a flow; within another run, this one is its child.

    Any way out but a return, Ctrl-C and cancellation too, marks the MLflow run failed.
    """
    set_library_defaults()
    home, parent, name = open_home(), _CURRENT.get(None), recipe.name or model_slug(model_label(recipe.model))
    addresses = lasting_addresses(home)
    if not parent and is_from_a_deployment():
        die_with_parent()  # a run must not outlive `kiln up`
        outlast_restarts()
    tags = {
        "kiln.version": KILN_VERSION,
        "kiln.flow": str(flow_run.flow_name),
        "prefect.flow_run_id": str(flow_run.id),
        "mlflow.note.content": f"[This run in Prefect]({addresses.prefect_page(str(flow_run.id))})",
    }
    tags |= {"mlflow.parentRunId": parent.tracker.run_id} if parent else {}
    with failure_announced(name):
        tracker = Tracker(home, f"{name} {flow_run.name}", tags)
    with marked_as_running(home, tracker.run_id), failure_announced(name, tracker.run_id):
        try:
            with recordable_errors(), ExitStack() as resources:
                if not parent:
                    resources.enter_context(logs_sent_to_prefect())
                    close_abandoned(home, tracker.client)
                tracker.params(recipe.flat())
                run = Run(
                    home, tracker, resources, mlflow_page=addresses.mlflow_page(tracker.experiment_id, tracker.run_id)
                )
                if run.mlflow_page:
                    create_link_artifact(run.mlflow_page, "This run in MLflow", "mlflow-run")
                resources.callback(_CURRENT.reset, _CURRENT.set(run))
                yield run
        except BaseException as error:
            _mark_failed(tracker, error)
            raise
        tracker.finish("FINISHED")


@contextmanager
def failure_announced(name: str, mlflow_run_id: str | None = None) -> Iterator[None]:
    """Once, by the outermost run. Without the cause, which may name files that a chat room should not see."""
    is_child = _CURRENT.get(None) is not None
    try:
        with recordable_errors():
            yield
    except Exception as error:
        if not is_child and not is_interruption(error):
            announce("failed", name, f"The run {flow_run.name} failed. Its page in Prefect says why.", mlflow_run_id)
        raise


def _mark_failed(tracker: Tracker, error: BaseException) -> None:
    cause = str(error) if isinstance(error, KilnError) else repr(error)
    was_stopped = is_interruption(error) or not isinstance(error, Exception)
    try:
        tracker.tags({"kiln.error": "Interrupted." if was_stopped else without_secrets(cause)})
        tracker.finish("FAILED")
    except Exception:  # must not hide the run's own error
        log.warning("MLflow could not be told that run %s failed.", tracker.run_id)
