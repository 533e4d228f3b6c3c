"""Keep Prefect from losing a post when two are under way: they share one pool, which the first to end closes."""

from httpx import AsyncHTTPTransport


class _LastingTransport(AsyncHTTPTransport):
    async def __aexit__(self, *_: object) -> None:
        """The pool lasts as long as the process."""


def let_webhook_calls_overlap() -> None:
    """Patch Prefect. Call it in the server's process."""
    from prefect.blocks import webhook

    vars(webhook)["_http_transport"] = _LastingTransport()
