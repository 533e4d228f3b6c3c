"""Automations that end a run whose host has died. Nothing else would, and nothing would be posted."""

from datetime import timedelta

from prefect import get_client
from prefect.client.schemas.objects import StateType
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import AutomationCore, EventTrigger, Posture

from kiln.tasks.runtime.notifications import OF_KILN

# Name -> the events after which another must follow, how soon, and what the run's page says if none does.
SILENCES = {
    # Five heartbeats, so that a restart of the server is not taken for one of the worker.
    "kiln-no-heartbeat": (
        ("heartbeat", "Cancelling"),
        timedelta(minutes=15),
        "The run has sent no heartbeat for 15 minutes. Its worker or its host has died.",
    ),
    # A Kubernetes job may wait a day for its cards.
    "kiln-never-started": (
        ("Pending", "Submitting", "InfrastructurePending"),
        timedelta(hours=25),
        "A worker took the run, and has not started it in 25 hours.",
    ),
}


def watch_heartbeats() -> None:
    """Create the automations. One that exists stays: it is watching runs, and may have been changed."""
    with get_client(sync_client=True) as client:
        for name, (events, within, message) in SILENCES.items():
            if client.read_automations_by_name(name):
                continue
            trigger = EventTrigger(
                match={"prefect.resource.id": "prefect.flow-run.*"},
                match_related=OF_KILN,
                after={f"prefect.flow-run.{event}" for event in events},
                expect={"prefect.flow-run.*"},  # a state's event bears its name, and Kiln has names of its own
                for_each={"prefect.resource.id"},
                posture=Posture.Proactive,
                within=within,
            )
            crash = ChangeFlowRunState(state=StateType.CRASHED, message=message)
            client.create_automation(AutomationCore(name=name, trigger=trigger, actions=[crash]))
