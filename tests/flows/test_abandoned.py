"""Records that a run could not close itself."""

import os
import shutil
import time
from uuid import UUID

import pytest

from kiln.core.errors import WriteError
from kiln.serving.process.ports import LOOPBACK, claim_port

pytestmark = pytest.mark.slow


@pytest.fixture
def cut_off(home, mlflow, recipe_for, monkeypatch):
    """A run that failed while MLflow took no writes: its marker, and its flow run's id."""
    from prefect import flow

    from kiln.tasks.runtime.tracked_run import tracked_run

    def refuse(*_, **__):
        raise WriteError("No space left on device")

    @flow
    def measuring(patch):
        with tracked_run(recipe_for()) as run:
            ids.append(run.tracker.run_id)
            for method in ("log_batch", "set_tag", "set_terminated"):
                patch.setattr(type(mlflow), method, refuse)
            refuse()

    ids = []
    with monkeypatch.context() as patch, pytest.raises(WriteError, match="No space"):
        measuring.with_options(validate_parameters=False)(patch)
    assert mlflow.get_run(ids[0]).info.status == "RUNNING"
    return home.running / ids[0], UUID(mlflow.get_run(ids[0]).data.tags["prefect.flow_run_id"])


def age(path, days):
    os.utime(path, (then := time.time() - days * 24 * 3600, then))


def test_a_run_that_could_not_tell_mlflow_is_closed_once_mlflow_is_back(home, mlflow, cut_off, monkeypatch):
    from mlflow.exceptions import MlflowException

    from kiln.tasks.runtime.abandoned import CUT_OFF, close_abandoned

    def down(*_):
        calls.append(1)
        raise MlflowException("Max retries exceeded")

    (marker, _), calls = cut_off, []
    age(marker, 100)
    age(other := shutil.copy(marker, home.running / ("0" * 32)), 100)
    with monkeypatch.context() as patch:
        patch.setattr(mlflow, "get_run", down)
        close_abandoned(home, mlflow)
    assert marker.exists() and other.exists() and calls == [1]

    close_abandoned(home, mlflow)
    run = mlflow.get_run(marker.name)
    assert (run.info.status, run.data.tags["kiln.error"]) == ("FAILED", CUT_OFF)
    assert not marker.exists() and not other.exists()


def test_another_store_is_not_asked_about_a_marker_which_lasts_a_month(home, cut_off):
    from mlflow import MlflowClient

    from kiln.tasks.runtime.abandoned import close_abandoned

    marker, elsewhere = cut_off[0], MlflowClient(f"http://{LOOPBACK}:{claim_port()}")
    elsewhere.get_run = lambda _: pytest.fail("it was asked")
    for days, stays in ((29, True), (31, False)):
        age(marker, days)
        close_abandoned(home, elsewhere)
        assert marker.exists() == stays


@pytest.mark.parametrize(("is_retried", "state"), [(False, "Crashed"), (True, "Running")])
def test_prefect_learns_of_it_too_unless_the_run_is_being_retried(home, mlflow, cut_off, is_retried, state):
    from prefect import get_client
    from prefect.states import Running

    from kiln.tasks.runtime.abandoned import close_abandoned

    marker, flow_run = cut_off
    with get_client(sync_client=True) as prefect:
        store, attempt, raised = marker.read_text().split()
        assert int(attempt) == prefect.read_flow_run(flow_run).run_count == 1
        prefect.set_flow_run_state(flow_run, Running(), force=True)  # a second attempt
        marker.write_text(f"{store} {1 if is_retried else 2} {raised}")
        age(marker, 1)
        close_abandoned(home, mlflow)
        assert prefect.read_flow_run(flow_run).state_name == state and not marker.exists()
