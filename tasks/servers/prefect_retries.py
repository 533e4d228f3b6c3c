"""Retry within the server when two writes to SQLite meet. Prefect answers 503, and its pages do not try again."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

App = Callable[..., Awaitable[None]]
Message = dict[str, Any]

PAUSES_S = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
TRY_AGAIN = 503


def retrying(app: App) -> App:
    async def serve(scope: Message, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request: list[Message] = []  # as far as it has been read
        for pause in PAUSES_S:
            if await _answered(app, dict(scope), _replaying(request, receive), send):
                return None
            await asyncio.sleep(pause)
        return await app(scope, _replaying(request, receive), send)

    return serve


def _replaying(seen: list[Message], receive: Any) -> Any:
    earlier = list(seen)

    async def replay() -> Message:
        if earlier:
            return earlier.pop(0)
        seen.append(await receive())
        return seen[-1]

    return replay


async def _answered(app: App, scope: Message, receive: Any, send: Any) -> bool:
    """False if the answer was a 503, of which the client then sees nothing."""
    is_busy = False

    async def send_unless_busy(message: Message) -> None:
        nonlocal is_busy
        is_busy |= message.get("status") == TRY_AGAIN
        if not is_busy:
            await send(message)

    try:
        await app(scope, receive, send_unless_busy)
    except Exception:  # Starlette raises again what its handler has answered
        if not is_busy:
            raise
    return not is_busy
