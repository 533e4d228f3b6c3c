"""Events, on their way through a real server to a webhook."""

import time
from datetime import UTC, datetime, timedelta
from typing import get_args
from uuid import UUID

import pytest

from support.webhook import until, webhook

pytestmark = pytest.mark.slow


def test_a_session_ends_only_when_every_event_is_stored_and_posted(home, monkeypatch):
    from prefect import get_client
    from prefect.events.filters import EventFilter, EventNameFilter

    from kiln.api.session import session
    from kiln.tasks.runtime import notifications

    monkeypatch.setattr(notifications, "_ANNOUNCED", [])  # by other tests
    monkeypatch.setenv("PGPASSWORD", "open sesame")
    monkeypatch.setenv("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    happenings, since = get_args(notifications.Happening), datetime.now(UTC)
    with webhook(delays_s=(0.5, 1.5)) as (url, posts), get_client(sync_client=True) as client:  # so that two overlap
        notifications.set_webhook(f"{url}-before")
        before = client.read_automations_by_name("kiln-webhook-releases")
        notifications.set_webhook(url)
        assert client.read_automations_by_name("kiln-webhook-releases") == before
        time.sleep(1)  # the server loads automations in the background
        try:
            with session(runs_stages=False):
                for happening in happenings:
                    notifications.announce(happening, "bot", "It said open sesame.", None)
            assert sorted(post["event"] for post in posts) == sorted(f"kiln.release.{one}" for one in happenings)
        finally:
            notifications.set_webhook(None)
        wanted = EventFilter(event=EventNameFilter(prefix=["kiln.release.", "prefect.automation.action.failed"]))
        stored = [event for event in client.read_events(wanted, limit=50).events if event.occurred > since]
    assert [event.payload.get("text") for event in stored] == ["It said ***."] * len(happenings)


def test_an_event_does_not_wait_for_one_from_before_the_server_started(home):
    from prefect.events import Event, emit_event

    from kiln.tasks.runtime.notifications import set_webhook

    resource = {"prefect.resource.id": "kiln.model.bot", "prefect.resource.name": "bot"}
    forgotten = Event(event="kiln.release.waiting", resource=resource, id=UUID("01900000-0000-7000-8000-000000000000"))
    with webhook() as (url, posts):
        set_webhook(url)
        try:
            time.sleep(1)
            assert emit_event("kiln.release.approved", resource, follows=forgotten).follows == forgotten.id
            assert until(lambda: posts, 120)[0]["event"] == "kiln.release.approved"
        finally:
            set_webhook(None)


@pytest.mark.extended
def test_a_run_whose_heartbeats_stop_is_crashed_and_posted(home, monkeypatch):
    from prefect import flow, get_client
    from prefect.events import emit_event
    from prefect.states import Completed, Running

    from kiln.tasks.runtime import heartbeats as prefect_heartbeats
    from kiln.tasks.runtime.notifications import OF_KILN, TAG, set_webhook

    events, _, message = prefect_heartbeats.SILENCES["kiln-no-heartbeat"]
    monkeypatch.setattr(prefect_heartbeats, "SILENCES", {"soon": (events, timedelta(seconds=10), message)})
    with webhook() as (url, posts), get_client(sync_client=True) as client:

        def beat(run):
            related = [OF_KILN] * bool(run.tags)
            emit_event(
                "prefect.flow-run.heartbeat", {"prefect.resource.id": f"prefect.flow-run.{run.id}"}, None, related
            )

        set_webhook(url)
        prefect_heartbeats.watch_heartbeats()
        try:
            runs = [client.create_flow_run(flow(lambda: 0), tags=tags, state=Running()) for tags in [[TAG]] * 3 + [[]]]
            dead, alive, ended, _ = runs
            time.sleep(1)
            for run in runs:
                beat(run)
            time.sleep(1)
            client.set_flow_run_state(ended.id, Completed(name="Refused"))
            until(lambda: beat(alive) or time.sleep(1) or posts, 90)
            states = [client.read_flow_run(run.id).state_name for run in runs]
        finally:
            client.delete_automation(client.read_automations_by_name("soon")[0].id)
            set_webhook(None)
    assert states == ["Crashed", "Running", "Refused", "Running"]
    assert [(post["event"], post["name"]) for post in posts] == [("prefect.flow-run.Crashed", dead.name)]
