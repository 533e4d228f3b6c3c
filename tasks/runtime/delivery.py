"""Wait for Prefect's background work. Events, task states and logs would be lost if its server stopped first."""

import logging
import time
from collections import deque
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import TaskRunFilter, TaskRunFilterId
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker

from kiln.tasks.runtime.notifications import wait_until_delivered

log = logging.getLogger(__name__)

RECORDING_TIMEOUT_S = 10
DELIVERY_TIMEOUT_S = 120  # Prefect on SQLite can wait 60 s for a lock, and then goes on
STARTED_TASKS: deque[UUID] = deque(maxlen=100)  # the latest of this process


def wait_until_recorded() -> None:
    """Wait for this process's logs, events and tasks.

    Call from a thread with no event loop, or Prefect will not wait.
    """
    APILogWorker.drain_all(timeout=RECORDING_TIMEOUT_S)
    EventsWorker.drain_all(timeout=RECORDING_TIMEOUT_S)
    if not wait_until_delivered(DELIVERY_TIMEOUT_S):
        log.warning("Prefect has not confirmed this command's event. The webhook may lack it.")
    deadline, started = time.monotonic() + RECORDING_TIMEOUT_S, list(STARTED_TASKS)
    STARTED_TASKS.clear()
    with get_client(sync_client=True) as client:
        while started and time.monotonic() < deadline:
            tasks = client.read_task_runs(task_run_filter=TaskRunFilter(id=TaskRunFilterId(any_=started)))
            if len(tasks) == len(started) and all(task.state and task.state.is_final() for task in tasks):
                return
            time.sleep(0.1)
