"""The deployments that `kiln up` offers. Each run is a process of its own."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from typing import Any

from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.runner import Runner
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from kiln.core.recipe import Recipe
from kiln.flows.recalibrate import recalibrate
from kiln.flows.release import release
from kiln.flows.sweep import sweep
from kiln.serving.server import Server
from kiln.tasks.notifications import TAG

SCHEDULED_TAG = "kiln-up-schedule"
WATCH_S = 1


class _Runner(Runner):
    def handle_sigterm(self, *_: Any, **__: Any) -> None:
        """As Ctrl-C, which lets runs and servers end in order. Prefect's own handler exits at once."""
        signal.raise_signal(signal.SIGINT)


def serve_deployments(
    ready: Callable[[], None], recipes: Sequence[Recipe] = (), servers: Sequence[Server] = (), *, sole: bool = False
) -> None:
    """Take runs until interrupted or a server dies, one at a time: they would compete for cards.

    `sole` says that nobody else serves schedules on this Prefect.
    """
    runner = _Runner(name="kiln", limit=1, query_seconds=2, pause_on_shutdown=False)
    common: dict[str, Any] = {"entrypoint_type": EntrypointType.MODULE_PATH, "paused": False}
    runner.add_flow(release, name="release", tags=[TAG], **common)
    runner.add_flow(sweep, name="sweep", tags=[TAG], **common)
    scheduled = [
        runner.add_flow(
            recalibrate,
            name=recipe.name,
            schedule=Cron(str(recipe.schedule.cron), timezone=recipe.schedule.timezone),
            parameters={"recipe": recipe.model_dump(mode="json")},
            concurrency_limit=1,
            tags=[TAG, SCHEDULED_TAG],
            **common,
        )
        for recipe in recipes
    ]
    if sole:
        _pause_all_but(scheduled)
    ready()
    asyncio.run(_serve(runner, servers))


def _pause_all_but(served: list[Any]) -> None:
    """A recipe that is no longer given would pile up runs that nobody takes."""
    with get_client(sync_client=True) as client:
        ours = DeploymentFilter(tags=DeploymentFilterTags(all_=[SCHEDULED_TAG]))
        for deployment in client.read_deployments(deployment_filter=ours):
            if deployment.id not in served:
                client.pause_deployment(deployment.id)


async def _serve(runner: Runner, servers: Sequence[Server]) -> None:
    taking = asyncio.ensure_future(runner.start())
    try:
        while not (await asyncio.wait([taking], timeout=WATCH_S))[0]:
            for server in servers:
                server.check_alive()
        taking.result()
    finally:
        if runner.started:
            await runner.astop()  # cancels its runs, for which it would otherwise wait
        taking.cancel()
        await asyncio.wait([taking])
