"""The deployments that `kiln up` offers. Each run is a process of its own."""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence
from typing import Any, cast
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags
from prefect.runner import Runner

from kiln.core.recipe import DEMO, Recipe
from kiln.flows.approve import approve
from kiln.flows.form import shorten_form
from kiln.flows.offers import Offer, is_paused, options_for, withdraw
from kiln.flows.recalibrate import recalibrate
from kiln.flows.release import release
from kiln.flows.sweep import sweep

log = logging.getLogger(__name__)

SCHEDULED_TAG = "kiln-up-schedule"
WATCH_S = 1
RECONNECT_S = 10


class _Runner(Runner):
    def handle_sigterm(self, *_: Any, **__: Any) -> None:
        """Treat it as Ctrl-C, which lets runs and servers end in order. Prefect's own handler exits at once."""
        signal.raise_signal(signal.SIGINT)


def offer_deployments(recipes: Sequence[Recipe], *, sole: bool) -> tuple[list[Runner], dict[str, str]]:
    """Create the deployments. Returns their runners, and those that are paused, each with the reason.

    `sole` says that nobody else serves schedules on this Prefect.
    """
    # Each lane takes one run at a time: releases would compete for cards. An approval must not wait for those.
    lanes = {
        "kiln": [
            Offer(release, "demo", DEMO),
            Offer(release, "release"),
            Offer(sweep, "sweep"),
            *(Offer(recalibrate, str(one.name), one, is_scheduled=True, tags=[SCHEDULED_TAG]) for one in recipes),
        ],
        "kiln-approvals": [Offer(approve, "approve")],
    }
    runners: list[Runner] = []
    served, paused = [], {}
    with get_client(sync_client=True) as client:
        for lane, offers in lanes.items():
            runners.append(_Runner(name=lane, limit=1, query_seconds=2, pause_on_shutdown=False))
            for offer in offers:
                options = options_for(client, offer)
                served.append(cast(UUID, runners[-1].add_flow(offer.flow, **options)))
                shorten_form(client, served[-1], offer.flow)
                if is_paused(options):
                    paused[offer.full_name] = "it was switched off in Prefect"
        scheduled = DeploymentFilter(tags=DeploymentFilterTags(all_=[SCHEDULED_TAG]))
        for deployment in client.read_deployments(deployment_filter=scheduled) if sole else ():
            if deployment.id not in served:  # it would pile up runs that nobody takes
                withdraw(client, deployment)
                paused[f"{recalibrate.name}/{deployment.name}"] = "its recipe was not given"
    return runners, paused


def take_runs(runners: Sequence[Runner], checks: Sequence[Callable[[], None]]) -> None:
    """Run what is queued, until interrupted or until one of the `checks`, which run every second, raises."""
    asyncio.run(_serve(runners, checks))


async def _serve(runners: Sequence[Runner], checks: Sequence[Callable[[], None]]) -> None:
    taking = [asyncio.ensure_future(_keep_taking(runner)) for runner in runners]
    try:
        while not (await asyncio.wait(taking, timeout=WATCH_S))[0]:
            for check in checks:
                check()
    finally:
        try:
            for runner in runners:
                if runner.started:
                    await runner.astop()  # cancels its runs, for which it would otherwise wait
        finally:
            for task in taking:
                task.cancel()
            await asyncio.wait(taking)


async def _keep_taking(runner: Runner) -> None:
    """A runner gives up on a server that has been away for some minutes. The schedules must outlast that."""
    while not runner.stopping:
        try:
            await runner.start()
        except Exception as error:
            log.warning("No runs can be taken from Prefect (%s). Waiting for it.", type(error).__name__)
            await _until_prefect_answers()


async def _until_prefect_answers() -> None:
    while True:
        await asyncio.sleep(RECONNECT_S)
        async with get_client() as client:
            if await client.api_healthcheck() is None:
                return
