"""Create a deployment, or bring it up to date, without undoing a pause that a person chose."""

from dataclasses import dataclass, field
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentUpdate
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from kiln.core.recipe import Recipe
from kiln.tasks.runtime.notifications import TAG

WITHDRAWN_TAG = "kiln-paused-no-recipe"  # tells Kiln's own pause from a person's


@dataclass(frozen=True)
class Offer:
    flow: Any
    name: str
    form: Recipe | dict[str, Any] | None = None  # what its recipe opens with, over the full defaults
    is_scheduled: bool = False  # as that recipe says
    tags: list[str] = field(default_factory=list)

    @property
    def full_name(self) -> str:
        return f"{self.flow.name}/{self.name}"


def options_for(client: SyncPrefectClient, offer: Offer) -> dict[str, Any]:
    """The options with which a flow is deployed. By module path: a run imports the Kiln that is installed."""
    earlier = find_deployment(client, offer.full_name)
    form = offer.form.model_dump(mode="json") if isinstance(offer.form, Recipe) else offer.form
    options = {
        "name": offer.name,
        "parameters": {"recipe": form} if form else {},
        "tags": [TAG, *offer.tags],
        "paused": bool(earlier and earlier.paused and WITHDRAWN_TAG not in earlier.tags),
        "entrypoint_type": EntrypointType.MODULE_PATH,
        # Its slot is a lease. A restart of the server forgets that, which ends the run and keeps the slot for good.
        "concurrency_limit": None,
    }
    if offer.is_scheduled and isinstance(offer.form, Recipe):
        when, is_on = offer.form.schedule, not earlier or all(schedule.active for schedule in earlier.schedules)
        options["schedule"] = Cron(str(when.cron), timezone=when.timezone, active=is_on)
    return options


def is_paused(options: dict[str, Any]) -> bool:
    """Whether the deployment's switch is off, or its schedule's."""
    return options["paused"] or ("schedule" in options and not options["schedule"].active)


def withdraw(client: SyncPrefectClient, deployment: DeploymentResponse) -> None:
    """Pause a schedule until it is offered again. One that is paused already stays whose it is."""
    if not deployment.paused:
        client.update_deployment(deployment.id, DeploymentUpdate(tags=sorted({*deployment.tags, WITHDRAWN_TAG})))
        client.pause_deployment(deployment.id)


def find_deployment(client: SyncPrefectClient, full_name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(full_name)
    except ObjectNotFound:
        return None
