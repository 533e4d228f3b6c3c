"""Prefect's client tries a refused connection again only if it has connected before. A child run starts a new one."""

from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient


def outlast_restarts() -> None:
    """For the process of a deployed run, whose server has answered and will be started again."""
    for kind in (PrefectHttpxAsyncClient, PrefectHttpxSyncClient):
        kind._has_connected = property(lambda _: True, lambda *_: None)  # type: ignore[assignment]
