"""Outcomes as Prefect events, and the automation that passes them on to a webhook."""

from typing import Literal

from prefect.events import emit_event

Happening = Literal["promoted", "refused", "failed"]


def announce(happening: Happening, name: str, text: str, mlflow_run_id: str) -> None:
    """`text` holds figures and names of layers, never a prompt."""
    resource = {"prefect.resource.id": f"kiln.model.{name}", "prefect.resource.name": name}
    payload = {"text": text, "mlflow_run_id": mlflow_run_id}
    emit_event(f"kiln.release.{happening}", resource, payload=payload)
