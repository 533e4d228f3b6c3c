"""Run a flow from any program: on the caller's Prefect and MLflow, or else on Kiln's own, which are started for it."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from importlib import import_module
from typing import TYPE_CHECKING

from kiln.core.disk.home import Home, open_home
from kiln.core.recipe import Recipe
from kiln.serving.environment import set_library_defaults
from kiln.serving.process.ports import release_port
from kiln.tasks.runtime.listener import LISTENER
from kiln.tasks.servers.addresses import MLFLOW_VARIABLE, bypass_proxy_for_loopback
from kiln.tasks.servers.prefect_server import prefect_api

if TYPE_CHECKING:
    from kiln.core.planning.inputs import Inputs
    from kiln.core.planning.plan import Plan

# Seconds of imports that the stages need, done while Prefect boots.
STAGE_IMPORTS = ("transformers.modeling_utils", "transformers.modeling_layers", "matplotlib.figure")


def begin() -> Home:
    """Set the libraries' defaults, keep requests to Kiln's servers off any proxy, and open KILN_HOME."""
    set_library_defaults()
    bypass_proxy_for_loopback()
    return open_home()


def check(recipe: Recipe, inputs: Inputs | None = None) -> Plan:
    """Plan the recipe, so that bad input is refused before any server starts."""
    begin()
    LISTENER.get().progress(0, 0, "checking the recipe")
    from kiln.core.planning.inputs import find_inputs
    from kiln.tasks.locating import locate

    inputs = inputs or find_inputs(recipe, locate)
    from kiln.tasks.plan import make_plan  # only now, since it loads torch

    try:
        return make_plan(inputs)[0]
    finally:
        if recipe.serving.port:  # the run claims it again
            release_port(recipe.serving.port)


@contextmanager
def session(*, runs_stages: bool = True) -> Iterator[Home]:
    """Import flows and Prefect only inside the block. Afterwards the caller's settings are as they were."""
    home = begin()
    with callers_mlflow(), ExitStack() as stack:
        wait = None
        if not _has_prefect():
            stack.enter_context(_prefect_settings_restored())
            wait = stack.enter_context(prefect_api(home))
        from prefect.context import refresh_global_settings_context

        if runs_stages:
            LISTENER.get().progress(0, 0, "starting Prefect and MLflow")
            import_module("kiln.tasks.runtime.tracking").mlflow_client(home)
            for name in STAGE_IMPORTS:
                import_module(name)
        if wait:
            refresh_global_settings_context()
            wait()
            stack.callback(_wait_until_recorded)
        yield home


@contextmanager
def callers_mlflow() -> Iterator[None]:
    """Use the store and the experiment of the caller's active run, and leave MLflow's global address as it was."""
    mlflow = sys.modules.get("mlflow")
    address = mlflow.get_tracking_uri() if mlflow and mlflow.is_tracking_uri_set() else None
    with _environment_restored("MLFLOW_"):
        if mlflow and (run := mlflow.active_run()):
            os.environ[MLFLOW_VARIABLE] = mlflow.get_tracking_uri()
            os.environ.setdefault("MLFLOW_EXPERIMENT_NAME", mlflow.get_experiment(run.info.experiment_id).name)
        _forget_mlflow_client()
        try:
            yield
        finally:
            _forget_mlflow_client()
            if mlflow := sys.modules.get("mlflow"):
                mlflow.set_tracking_uri(address)


def _forget_mlflow_client() -> None:
    if tracking := sys.modules.get("kiln.tasks.runtime.tracking"):
        tracking.mlflow_client.cache_clear()


def _has_prefect() -> bool:
    """Whether the caller is a flow or a task, whose server then takes Kiln's flow as a subflow."""
    context = sys.modules.get("prefect.context")
    return bool(context and (context.FlowRunContext.get() or context.TaskRunContext.get()))


@contextmanager
def _environment_restored(prefix: str) -> Iterator[None]:
    before = {name: value for name, value in os.environ.items() if name.startswith(prefix)}
    try:
        yield
    finally:
        for name in [name for name in os.environ if name.startswith(prefix)]:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _prefect_settings_restored() -> Iterator[None]:
    try:
        with _environment_restored("PREFECT_"):
            yield
    finally:
        if context := sys.modules.get("prefect.context"):
            # Prefect's own refresh would also create ~/.prefect.
            profile = context.GLOBAL_SETTINGS_CONTEXT.profile
            restored = context.SettingsContext(profile=profile, settings=context.Settings())
            context.GLOBAL_SETTINGS_CONTEXT = restored  # type: ignore[attr-defined]


def _wait_until_recorded() -> None:
    from kiln.tasks.runtime.delivery import wait_until_recorded

    def wait() -> None:
        with suppress(Exception):  # must not hide the flow's own error
            wait_until_recorded()

    # A notebook's thread has an event loop.
    (thread := threading.Thread(target=copy_context().run, args=(wait,), daemon=True)).start()
    thread.join()
