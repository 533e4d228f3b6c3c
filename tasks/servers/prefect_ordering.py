"""The order of events, for PREFECT_SERVER_EVENTS_CAUSAL_ORDERING.

Prefect holds an event back until it has seen the one before, and a restart makes it forget what it has seen.
The crash of a run that had just begun would be posted a quarter of an hour late.
"""

import time

from prefect.server.events.ordering import memory
from prefect.server.events.schemas.events import ReceivedEvent

_STARTED_MS = time.time() * 1000


class CausalOrdering(memory.CausalOrdering):
    async def wait_for_leader(self, event: ReceivedEvent) -> None:
        leader = event.follows
        if not (leader and leader.version == 7 and leader.int >> 80 < _STARTED_MS):  # such an id begins with its time
            await super().wait_for_leader(event)
