"""What has been released, and how it came to that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kiln.api.session import begin, callers_mlflow

if TYPE_CHECKING:
    from kiln.tasks.registry.overview import History, ModelStatus


def status() -> list[ModelStatus]:
    """Each model in the registry, with its champion, what waits, and its last and next recalibration."""
    home = begin()
    with callers_mlflow():
        from kiln.tasks.registry.overview import model_statuses
        from kiln.tasks.runtime.tracking import mlflow_client
        from kiln.tasks.servers.prefect_schedules import next_recalibrations

        models = model_statuses(mlflow_client(home))
    scheduled, otherwise = next_recalibrations(home)
    for model in models:
        found = scheduled.get(model.name, otherwise)
        model.next_recalibration, model.schedule_note = found.at, found.note
    return models


def history(name: str) -> History:
    """A model's versions, and its promotions, refusals, approvals and rollbacks with their reasons."""
    home = begin()
    with callers_mlflow():
        from kiln.tasks.registry.overview import model_history
        from kiln.tasks.runtime.tracking import mlflow_client

        return model_history(mlflow_client(home), name)
