"""What runs have left in Prefect."""

import time


def events(name, model, count=1):
    """The texts of that model's events, once there are so many: they arrive in the background."""
    from prefect import get_client
    from prefect.events.filters import EventFilter, EventNameFilter

    deadline, wanted = time.monotonic() + 120, EventFilter(event=EventNameFilter(name=[f"kiln.release.{name}"]))
    with get_client(sync_client=True) as client:
        while True:
            found = [
                one.payload["text"] for one in client.read_events(wanted, limit=50).events if one.resource.name == model
            ]
            if len(found) >= count or time.monotonic() > deadline:
                return found
            time.sleep(0.2)


def state_of(mlflow, run_id):
    from prefect import get_client

    with get_client(sync_client=True) as client:
        return client.read_flow_run(mlflow.get_run(run_id).data.tags["prefect.flow_run_id"]).state


def files_holding(marker, *folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path for path in paths if marker.encode() in path.read_bytes()]
