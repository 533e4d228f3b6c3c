"""A process that is killed outright cannot close its records. The next run on that KILN_HOME does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from prefect import get_client
from prefect.exceptions import PrefectException
from prefect.runtime import flow_run
from prefect.states import Crashed

from kiln.tasks.home import Home

log = logging.getLogger(__name__)

CAUSE = "The process was killed."


@contextmanager
def marked_as_running(home: Home, run_id: str) -> Iterator[None]:
    """By a lock, which ends with the process. The marker appears only once it is held."""
    marker = home.running / run_id
    marker.parent.mkdir(exist_ok=True)
    with FileLock(marker.with_suffix(".lock")):
        marker.touch()
        try:
            yield
        finally:
            marker.unlink()
            marker.with_suffix(".lock").unlink(missing_ok=True)


def runs_under_way(home: Home) -> bool:
    for lock in home.running.glob("*.lock"):
        try:
            with FileLock(lock, timeout=0):
                continue
        except Timeout:
            return True
    return False


def close_abandoned(home: Home, client: MlflowClient) -> None:
    for marker in (path for path in home.running.glob("*") if not path.suffix):
        with suppress(Timeout), FileLock(marker.with_suffix(".lock"), timeout=0):
            with suppress(MlflowException, PrefectException):  # it may have been recorded on other servers
                _close(client, marker.name)
            marker.unlink(missing_ok=True)
            marker.with_suffix(".lock").unlink(missing_ok=True)


def _close(client: MlflowClient, run_id: str) -> None:
    run = client.get_run(run_id)
    if run.info.status != "RUNNING":
        return
    log.info("The process of the earlier run %s was killed. Its records now say so.", run.info.run_name)
    client.set_tag(run_id, "kiln.error", CAUSE)
    client.set_terminated(run_id, "KILLED")
    flow_run_id = UUID(run.data.tags["prefect.flow_run_id"])
    if str(flow_run_id) not in (flow_run.id, flow_run.root_flow_run_id):  # a retry keeps the id
        with get_client(sync_client=True) as prefect:
            if (state := prefect.read_flow_run(flow_run_id).state) and state.is_running():
                prefect.set_flow_run_state(flow_run_id, Crashed(message=CAUSE), force=True)
