"""The deployments that `kiln up` offers. Each run is a process of its own."""

import asyncio
from collections.abc import Callable

from prefect.runner import Runner
from prefect.types.entrypoint import EntrypointType

from kiln.flows.release import release


def serve_deployments(ready: Callable[[], None]) -> None:
    """Take runs until interrupted, one at a time: they would compete for cards."""
    runner = Runner(name="kiln", limit=1, query_seconds=2, pause_on_shutdown=False)
    runner.add_flow(release, name="release", entrypoint_type=EntrypointType.MODULE_PATH)
    ready()
    asyncio.run(runner.start())
