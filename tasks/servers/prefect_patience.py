"""Have Prefect's client retry a refused connection. By itself it does so only if it has connected before."""

from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient


def outlast_restarts() -> None:
    """Patch the client of a deployed run, whose server has answered and will be started again."""
    for kind in (PrefectHttpxAsyncClient, PrefectHttpxSyncClient):
        kind._has_connected = property(lambda _: True, lambda *_: None)  # type: ignore[assignment]
