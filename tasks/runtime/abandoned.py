"""Close the records of runs that were killed, or cut off from their stores. The next run on that KILN_HOME does it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from uuid import UUID

from filelock import FileLock, Timeout
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from prefect import get_client
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run
from prefect.states import Crashed

from kiln.core.disk.home import Home
from kiln.core.secrets import without_login
from kiln.tasks.runtime.tracking import mlflow_client

log = logging.getLogger(__name__)

KILLED = "The process was killed."
CUT_OFF = "The run failed, and could not record why: a server was down, or the disk was full."
KEPT_S = 30 * 24 * 3600  # a marker whose store is no longer in use
REPORTING_S = 10  # what a run that has raised may take to tell Prefect itself
_RAISED = "raised"


@dataclass(frozen=True)
class _Marker:
    """A run that is under way. Its file is named after the MLflow run. It is empty if nothing could be written."""

    store: str | None
    attempt: int | None  # a retry keeps the flow run's id
    has_raised: bool
    age_s: float


@contextmanager
def marked_as_running(home: Home, run_id: str) -> Iterator[None]:
    """Mark a run.

    By a lock, which ends with the process. The marker appears only once that is held, and outlives any error.
    """
    marker = home.running / run_id
    with FileLock(marker.with_suffix(".lock")):
        try:
            marker.write_text(f"{_store(mlflow_client(home))} {flow_run.run_count}")
            yield
        except BaseException:
            with suppress(OSError), marker.open("a") as file:  # in the block that it has, so even on a full disk
                file.write(f" {_RAISED}")
            raise
        else:
            marker.unlink()
        finally:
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
    """Mark dead runs as failed. Never raises: what cannot be closed now waits for the next call."""
    try:
        for path in (path for path in home.running.glob("*") if not path.suffix):
            with suppress(Timeout, FileNotFoundError), FileLock(path.with_suffix(".lock"), timeout=0):
                if _is_settled(client, path.name, _read(path)):
                    path.unlink()
                path.with_suffix(".lock").unlink(missing_ok=True)
    except Exception as error:  # of any client or driver; each further marker would wait as long
        log.warning(
            "The records of an earlier run are still open (%s). The next run tries again.", type(error).__name__
        )


def _store(client: MlflowClient) -> str:
    return sha256(without_login(client.tracking_uri).encode()).hexdigest()[:16]


def _read(path: Path) -> _Marker:
    words = path.read_text(errors="replace").split()
    store, attempt = (words[0], int(words[1])) if words[1:] and words[1].isdecimal() else (None, None)
    return _Marker(store, attempt, _RAISED in words, time.time() - path.stat().st_mtime)


def _is_settled(client: MlflowClient, run_id: str, marker: _Marker) -> bool:
    if marker.store not in (None, _store(client)):
        return marker.age_s > KEPT_S
    cause, status = (CUT_OFF, "FAILED") if marker.has_raised else (KILLED, "KILLED")
    try:
        run = client.get_run(run_id)
        if (run.info.status, run.info.lifecycle_stage) == ("RUNNING", "active"):
            client.set_tag(run_id, "kiln.error", run.data.tags.get("kiln.error", cause))
            client.set_terminated(run_id, status)
            log.info("The earlier run %s was left open. Its records now say: %s", run.info.run_name, cause)
    except MlflowException as error:
        if error.get_http_status_code() >= 500:
            raise
        is_gone = marker.store is not None and error.error_code == "RESOURCE_DOES_NOT_EXIST"
        return is_gone or marker.age_s > KEPT_S  # or it is another store's, or another login's
    return _close_flow_run(run.data.tags.get("prefect.flow_run_id"), marker, cause)


def _close_flow_run(flow_run_id: str | None, marker: _Marker, cause: str) -> bool:
    if flow_run_id in (None, flow_run.id):
        return True
    with suppress(ObjectNotFound), get_client(sync_client=True) as prefect:  # it may be on another server
        found = prefect.read_flow_run(UUID(flow_run_id))
        is_open = found.state is not None and (found.state.is_running() or found.state.is_cancelling())
        if is_open and marker.attempt in (None, found.run_count):
            if marker.has_raised and marker.age_s < REPORTING_S:
                return False
            prefect.set_flow_run_state(found.id, Crashed(message=cause))
    return True
