"""Prefect's server, closed to other web pages. Its CORS setting hides answers from them, but still lets them ask."""

import os
from typing import Any
from urllib.parse import urlsplit

from kiln.core.host.startup import spare_full_collections
from kiln.tasks.servers.prefect_automations import reload_automations_without_blocking
from kiln.tasks.servers.prefect_retries import App, retrying
from kiln.tasks.servers.prefect_webhooks import let_webhook_calls_overlap

AUTH_VARIABLE = "PREFECT_SERVER_API_AUTH_STRING"
LOOPBACK_NAMES = ("127.0.0.1", "localhost", "::1")


def create_app() -> App:
    spare_full_collections()
    from prefect.server.api.server import create_app as create_prefect_app

    reload_automations_without_blocking()
    let_webhook_calls_overlap()
    return same_origin_only(retrying(create_prefect_app()), any_host=bool(os.environ.get(AUTH_VARIABLE)))


def same_origin_only(app: App, *, any_host: bool) -> App:
    """Refuse requests from other pages.

    Without a login the host must be loopback too: a page can point a name of its own at 127.0.0.1.
    """

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope.get("headers", ())}
        if scope["type"] == "lifespan" or _is_own(headers.get("host", ""), headers.get("origin"), any_host):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await send({"type": "http.response.start", "status": 403, "headers": [(b"content-type", b"text/plain")]})
            await send({"type": "http.response.body", "body": b"This server answers only its own pages.\n"})

    return guarded


def _is_own(host: str, origin: str | None, any_host: bool) -> bool:
    try:
        known = any_host or urlsplit(f"//{host}").hostname in LOOPBACK_NAMES
        return known and (origin is None or urlsplit(origin).netloc == host)
    except ValueError:
        return False
