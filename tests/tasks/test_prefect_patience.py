import httpx
from prefect.client.base import PrefectHttpxAsyncClient, PrefectHttpxSyncClient

from kiln.tasks.servers.prefect_patience import outlast_restarts


def test_a_new_client_waits_for_a_server_that_is_restarting(monkeypatch):
    def answer(request):
        tries.append(request)
        if len(tries) == 1:
            raise httpx.ConnectError("refused")
        return httpx.Response(200)

    for kind in (PrefectHttpxAsyncClient, PrefectHttpxSyncClient):
        monkeypatch.setattr(kind, "_has_connected", False, raising=False)  # to have it undone
    tries = []
    outlast_restarts()
    assert PrefectHttpxSyncClient(transport=httpx.MockTransport(answer)).get("http://127.0.0.1/api").is_success
