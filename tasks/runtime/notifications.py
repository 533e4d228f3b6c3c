"""Outcomes as Prefect events, and the automation that passes them on to a webhook."""

import time
from contextlib import suppress
from typing import Any, Literal

from prefect import get_client
from prefect.events import Event, emit_event
from prefect.events.filters import EventFilter, EventNameFilter, EventOccurredFilter
from prefect.exceptions import ObjectNotFound

from kiln.core.secrets import without_secrets

TAG = "kiln"  # of Kiln's deployments
OF_KILN: Any = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}
BLOCK = "kiln-webhook"
# `text` is what chat services show.
_PAYLOAD = """{"event": {{ event.event | tojson }}, "name": {{ event.resource.name | tojson }},
"text": {{ (event.resource.name ~ ": " ~ event.payload.get("text", "The run crashed.")) | tojson }},
"mlflow_run_id": {{ event.payload.get("mlflow_run_id") | tojson }}}"""

Happening = Literal["promoted", "refused", "failed", "waiting", "approved", "rolled_back", "retest_failed", "no_winner"]
_ANNOUNCED: list[Event] = []  # by this process, and not yet seen to have arrived


def announce(happening: Happening, name: str, text: str, mlflow_run_id: str | None) -> None:
    """Send an event. `text` holds figures and names of layers, never a prompt."""
    resource = {"prefect.resource.id": f"kiln.model.{name}", "prefect.resource.name": name}
    payload = {"text": without_secrets(text), "mlflow_run_id": mlflow_run_id}
    if event := emit_event(f"kiln.release.{happening}", resource, payload=payload):
        _ANNOUNCED.append(event)


def wait_until_delivered(timeout_s: float) -> bool:
    """Whether the server has stored what this process announced, and has called the webhook if there is one."""
    if not _ANNOUNCED:
        return True
    deadline, ids = time.monotonic() + timeout_s, {str(event.id) for event in _ANNOUNCED}
    since = _ANNOUNCED[0].occurred
    _ANNOUNCED.clear()
    with get_client(sync_client=True) as client:

        def stored(*prefixes: str) -> list[Any]:
            wanted = EventFilter(
                event=EventNameFilter(prefix=list(prefixes)), occurred=EventOccurredFilter(since=since)
            )
            return client.read_events(wanted, limit=50).events

        has_webhook = bool(client.read_automations_by_name(f"{BLOCK}-releases"))
        while time.monotonic() < deadline:
            arrived = {str(event.id) for event in stored("kiln.release.")}
            if has_webhook:
                calls = stored("prefect.automation.action.executed", "prefect.automation.action.failed")
                arrived &= {cause.id.removeprefix("prefect.event.") for call in calls for cause in call.related}
            if ids <= arrived:
                return True
            time.sleep(0.1)
    return False


def set_webhook(url: str | None) -> None:
    """Post events to this address.

    The address is often a secret, so it is kept in a Prefect block and never in a recipe. None removes it.
    """
    from prefect.blocks.webhook import Webhook
    from prefect.events.actions import CallWebhook
    from prefect.events.schemas.automations import AutomationCore, EventTrigger

    triggers: dict[str, dict[str, Any]] = {
        f"{BLOCK}-releases": {"expect": {"kiln.release.*"}},
        f"{BLOCK}-crashes": {"expect": {"prefect.flow-run.Crashed"}, "match_related": OF_KILN},
    }
    with get_client(sync_client=True) as client:
        calls: list[Any] = []
        if url:
            webhook: Any = Webhook.model_validate({"url": url, "headers": {"Content-Type": "application/json"}})
            calls.append(CallWebhook(block_document_id=webhook.save(BLOCK, overwrite=True), payload=_PAYLOAD))
        for name, trigger in triggers.items():
            earlier = client.read_automations_by_name(name)
            if any(automation.actions == calls for automation in earlier):
                continue  # an event could fall between it and a new one
            for automation in earlier:
                client.delete_automation(automation.id)
            if calls:
                each = EventTrigger(**trigger, for_each={"prefect.resource.id"})
                client.create_automation(AutomationCore(name=name, trigger=each, actions=calls))
        if not url:
            with suppress(ValueError, ObjectNotFound):
                Webhook.delete(BLOCK)
