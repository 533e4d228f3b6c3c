"""A run within a flow: each stage is a Prefect task, and all that it finds goes to one MLflow run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self, TypeVar
from uuid import UUID

import mlflow
from mlflow.exceptions import MlflowException
from prefect import task
from prefect.artifacts import create_link_artifact
from prefect.cache_policies import NO_CACHE
from prefect.runtime import flow_run, task_run

from kiln.core.checkpoint.source import model_label
from kiln.core.disk.cache import KILN_VERSION
from kiln.core.disk.home import Home, open_home
from kiln.core.errors import InputError, KilnError, is_interruption
from kiln.core.host.isolation import die_with_parent
from kiln.core.models.pinned import Model
from kiln.core.parts import Spread
from kiln.core.recipe import Recipe, model_slug
from kiln.core.secrets import without_secrets
from kiln.serving.environment import set_library_defaults
from kiln.tasks.cluster.parts import leave_ray, over_ray
from kiln.tasks.runtime.abandoned import close_abandoned, marked_as_running
from kiln.tasks.runtime.delivery import STARTED_TASKS
from kiln.tasks.runtime.live_progress import LiveProgress
from kiln.tasks.runtime.notifications import announce
from kiln.tasks.runtime.permissions import check_permitted, is_from_a_deployment
from kiln.tasks.runtime.recordable import logs_sent_to_prefect, recordable_errors
from kiln.tasks.runtime.run import Run
from kiln.tasks.runtime.tracking import DESCRIPTION, Tracker, mlflow_client
from kiln.tasks.servers.addresses import lasting_addresses
from kiln.tasks.servers.prefect_patience import outlast_restarts

log = logging.getLogger(__name__)

Result = TypeVar("Result")
INHERITED_TAGS = ("kiln.version", "kiln.name", "kiln.model", "kiln.target", "kiln.preset", "prefect.flow_run_id")


@dataclass
class TrackedRun(Run):
    tracker: Tracker
    mlflow_page: str | None = None
    bar: LiveProgress | None = None  # of the stage that is running
    parent_run: str | None = None  # the user's, that the outermost run follows
    lineage: dict[str, str] = field(default_factory=dict)  # the tags of a version that is judged again

    @property
    def logs(self) -> Path:
        return self.home.logs / self.tracker.run_id

    def progress(self, done: float, total: int, unit: str) -> None:
        super().progress(done, total, unit)
        if self.bar:
            self.bar.show(done, total, unit)

    def execute(self, name: str, work: Callable[[], Result]) -> Result:
        """Do it as a task in the calling thread: one that is submitted cannot be interrupted by a cancellation."""

        # It takes no arguments, or Prefect would walk through every token and tensor, looking for futures.
        @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        @recordable_errors()
        def stage() -> Result:
            STARTED_TASKS.append(UUID(task_run.id))
            self.bar = bar = LiveProgress(name)
            try:
                result = Run.execute(self, name, work)
                bar.finish()
                return result
            finally:
                self.bar = None

        return stage()

    @contextmanager
    def child(self, name: str) -> Iterator[Self]:
        inherited = self.tracker.client.get_run(self.tracker.run_id).data.tags
        tags = {key: inherited[key] for key in INHERITED_TAGS if key in inherited}
        tracker = Tracker(self.home, name, tags | {"mlflow.parentRunId": self.tracker.run_id})
        with marked_as_running(self.home, tracker.run_id), _ending(tracker), super().child(name) as run:
            yield replace(run, tracker=tracker)

    def spread(self, workers: int, model: Model, key: str, device: str = "cpu") -> Spread:
        self.resources.callback(leave_ray)
        return over_ray(workers, model, key, device)

    def release_workers(self) -> None:
        leave_ray()


# A flow's parameters cannot carry it to a child flow.
_ENCLOSING: ContextVar[TrackedRun | None] = ContextVar("enclosing run", default=None)


@contextmanager
def tracked_run(recipe: Recipe) -> Iterator[TrackedRun]:
    """Open a flow's MLflow run, as a child of the enclosing run, the recipe's parent, or the caller's active run.

    An error or Ctrl-C marks the MLflow run failed. Cancelling a deployment's run marks it killed.
    """
    set_library_defaults()
    home, parent, name = open_home(), _ENCLOSING.get(), recipe.name or model_slug(model_label(recipe.model))
    addresses = lasting_addresses(home)
    if is_from_a_deployment() and not flow_run.parent_flow_run_id:  # the process is Kiln's own
        die_with_parent()  # a run must not outlive `kiln up`
        outlast_restarts()
    tags = {
        "kiln.version": KILN_VERSION,
        "kiln.flow": str(flow_run.flow_name),
        "prefect.flow_run_id": str(flow_run.id),
        DESCRIPTION: f"[This run in Prefect]({addresses.prefect_page(str(flow_run.id))})",
    }
    with failure_announced(name):
        follows = parent.parent_run if parent else _users_run(home, recipe)
        if above := parent.tracker.run_id if parent else follows:
            tags["mlflow.parentRunId"] = above
        tracker = Tracker(home, f"{name} {flow_run.name}", recipe.tag_values | tags)
    with (
        marked_as_running(home, tracker.run_id),
        failure_announced(name, tracker.run_id),
        _ending(tracker),
        recordable_errors(),
        ExitStack() as resources,
    ):
        if not parent:
            resources.enter_context(logs_sent_to_prefect())
            close_abandoned(home, tracker.client)
        tracker.params(recipe.flat())
        page = addresses.mlflow_page(tracker.experiment_id, tracker.run_id)
        run = TrackedRun(home, tracker, resources, mlflow_page=page, parent_run=follows)
        if page:
            create_link_artifact(page, "This run in MLflow", "mlflow-run")
        resources.callback(_ENCLOSING.reset, _ENCLOSING.set(run))
        check_permitted(recipe)
        yield run


def _users_run(home: Home, recipe: Recipe) -> str | None:
    if not recipe.parent_run:
        return active.info.run_id if (active := mlflow.active_run()) else None
    try:
        return str(mlflow_client(home).get_run(recipe.parent_run).info.run_id)
    except MlflowException as error:
        if error.get_http_status_code() >= 500:
            raise
        raise InputError(
            f"MLflow has no run {recipe.parent_run} to be the parent. If it is on another server, set "
            "MLFLOW_TRACKING_URI to that one, or name the run in a tag."
        ) from None


@contextmanager
def _ending(tracker: Tracker) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        _mark_failed(tracker, error)
        raise
    tracker.finish("FINISHED")


@contextmanager
def failure_announced(name: str, mlflow_run_id: str | None = None) -> Iterator[None]:
    """Announce a failure.

    Once, by the outermost run. Without the cause, which may name files that a chat room should not see.
    """
    is_child = _ENCLOSING.get() is not None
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
        tracker.finish("KILLED" if was_stopped and is_from_a_deployment() else "FAILED")
    except Exception:  # must not hide the run's own error
        log.warning("MLflow could not be told that run %s failed.", tracker.run_id)
