"""Keep Prefect on SQLite from hanging for good when an automation changes (its issue 23055, fixed in 3.8.6).

After the commit it blocks its event loop until it has a lock, which a check on that same loop takes every 5 s.
"""

import asyncio
from collections.abc import Coroutine
from typing import Any

_UNDER_WAY: set[asyncio.Task[None]] = set()  # the loop holds its tasks only weakly


def reload_automations_without_blocking() -> None:
    """Patch Prefect. Call it in the server's process. A Prefect that has the fix is not changed by it."""
    from prefect.server.events.models import automations
    from prefect.utilities.asyncutils import run_coro_as_sync

    def start(reloading: Coroutine[Any, Any, None]) -> None:
        try:
            task = asyncio.get_running_loop().create_task(reloading)
        except RuntimeError:  # there is no loop to block
            run_coro_as_sync(reloading)
        else:
            _UNDER_WAY.add(task)
            task.add_done_callback(_UNDER_WAY.discard)

    vars(automations)["run_coro_as_sync"] = start
