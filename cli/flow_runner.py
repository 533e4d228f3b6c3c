"""Run one flow from the terminal, starting a Prefect server for it if there is none."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from kiln.cli.terminal import Terminal
from kiln.core.disk.home import Home, open_home
from kiln.core.recipe import Recipe
from kiln.tasks.servers.addresses import bypass_proxy_for_loopback
from kiln.tasks.servers.prefect_server import prefect_api

if TYPE_CHECKING:
    from kiln.tasks.plan import Plan

Result = TypeVar("Result")
RECORDING_TIMEOUT_S = 10
DELIVERY_TIMEOUT_S = 120  # Prefect on SQLite can wait 60 s for a lock, and then goes on


@dataclass(frozen=True)
class FlowSession:
    home: Home
    plan: Plan
    terminal: Terminal
    wait_for_prefect: Callable[[], None]

    def run(self, flow: Callable[..., Result], *args: Any) -> Result:
        from kiln.tasks.runtime.tracking import mlflow_client

        self.terminal.progress(0, 0, "starting Prefect and MLflow")
        mlflow_client(self.home)
        if self.plan.recipe.until != "plan":  # seconds of imports that the stages need, while Prefect boots
            for name in ("transformers.modeling_utils", "transformers.modeling_layers", "matplotlib.figure"):
                import_module(name)
        self.wait_for_prefect()
        flow_runs: list[Any] = []
        noting = flow.with_options(on_running=[lambda flow, flow_run, state: flow_runs.append(flow_run.id)])  # type: ignore[attr-defined]
        try:
            return noting(*args)
        finally:
            with suppress(Exception):  # must not hide the flow's own error
                _wait_until_recorded(flow_runs, self.terminal.stages_seen)


@contextmanager
def flow_session(recipe: Recipe | Callable[[], Recipe]) -> Iterator[FlowSession]:
    """Import flows inside the block. While the server boots the recipe is planned, so bad input fails at once.

    A recipe that cannot be made without importing Prefect is given as a function.
    """
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with _booting_prefect() as (home, wait_for_prefect), Terminal() as terminal:
        terminal.progress(0, 0, "checking the recipe")
        from kiln.tasks.plan import make_plan

        yield FlowSession(home, make_plan(recipe() if callable(recipe) else recipe), terminal, wait_for_prefect)


@contextmanager
def prefect_session() -> Iterator[Home]:
    """To announce an event, or to call a flow that has no plan. Import Prefect only inside the block."""
    with _booting_prefect() as (home, wait_for_prefect):
        import_module("kiln.tasks.runtime.notifications")  # and with it Prefect, while the server boots
        wait_for_prefect()
        try:
            yield home
        finally:
            with suppress(Exception):  # must not hide the block's own error
                _wait_until_recorded([], 0)


@contextmanager
def _booting_prefect() -> Iterator[tuple[Home, Callable[[], None]]]:
    home = open_home()
    bypass_proxy_for_loopback()
    # Kiln tells of errors and progress itself. Prefect's own lines, tracebacks included, still reach its UI.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with redirect_stdout(sys.stderr), prefect_api(home) as wait_for_prefect:
        yield home, wait_for_prefect


def _wait_until_recorded(flow_runs: list[Any], stages: int) -> None:
    """Events, task states and logs travel in the background, and would be lost if the server stopped now."""
    from prefect import get_client
    from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    from kiln.tasks.runtime.notifications import wait_until_delivered

    APILogWorker.drain_all(timeout=RECORDING_TIMEOUT_S)
    EventsWorker.drain_all(timeout=RECORDING_TIMEOUT_S)
    if not wait_until_delivered(DELIVERY_TIMEOUT_S):
        print("Warning: Prefect has not confirmed this command's event. The webhook may lack it.", file=sys.stderr)
    deadline = time.monotonic() + RECORDING_TIMEOUT_S
    with get_client(sync_client=True) as client:
        while flow_runs and time.monotonic() < deadline:
            tasks = client.read_task_runs(flow_run_filter=FlowRunFilter(id=FlowRunFilterId(any_=flow_runs)))
            if len(tasks) >= stages and all(task.state and task.state.is_final() for task in tasks):
                return
            time.sleep(0.1)
