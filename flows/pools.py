"""Deployments on two work pools: one prepares bundles, and hands them through the registry to one that serves."""

from contextlib import suppress
from typing import Any, cast
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound

from kiln.core.errors import InputError
from kiln.core.recipe import DEMO, Recipe, changed
from kiln.flows.approve import approve
from kiln.flows.form import shorten_form
from kiln.flows.offers import Offer, find_deployment, is_paused, options_for, withdraw
from kiln.flows.promote import promote
from kiln.flows.recalibrate import recalibrate
from kiln.flows.release import release
from kiln.flows.retest import retest

# With this many, a run waits about eight minutes for a server that is restarting, in place of one.
_PATIENCE = {"PREFECT_CLIENT_MAX_RETRIES": "8"}
# Job variables are fields of the run form. Prefect's own template has the command and the environment among them,
# and merges in an `env` that no template declares, unless undeclared variables are refused.
PROCESS_TEMPLATE: dict[str, Any] = {
    "job_configuration": {"stream_output": True, "env": _PATIENCE},
    "variables": {"type": "object", "properties": {}, "additionalProperties": False},
}
_HARMLESS_TYPES = ("integer", "number", "boolean")


def deploy_to_pools(
    recipe: Recipe | None, prepare_pool: str, serve_pool: str, *, allow_code: bool = False
) -> tuple[dict[str, str], list[str]]:
    """Creates pools that are missing. Returns each deployment's name with its pool, and those that are paused."""
    with get_client(sync_client=True) as client:
        missing = [pool for pool in dict.fromkeys([prepare_pool, serve_pool]) if not _exists(client, pool, allow_code)]
        for pool in missing:
            client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=PROCESS_TEMPLATE))
        makers, judges = _offers(client, recipe, prepare_pool, serve_pool)
        pools, paused = {}, []
        for pool, offers in ((serve_pool, judges), (prepare_pool, makers)):  # no bundle is handed to nobody
            for offer in offers:
                options, queue = options_for(client, offer), _queue(client, offer, pool)
                deployment = RunnerDeployment.from_flow(
                    offer.flow, work_pool_name=pool, work_queue_name=queue, **options
                )
                shorten_form(client, cast(UUID, deployment.apply()), offer.flow)
                pools[offer.full_name] = pool
                paused += [offer.full_name] * is_paused(options)
        if recipe and recipe.name and not recipe.schedule.cron:
            earlier = find_deployment(client, f"{recalibrate.name}/{recipe.name}")
            if earlier and earlier.work_pool_name:  # it would go on releasing by the recipe as it was
                withdraw(client, earlier)
                paused.append(f"{recalibrate.name}/{recipe.name}")
    return pools, paused


def _offers(
    client: SyncPrefectClient, recipe: Recipe | None, prepare_pool: str, serve_pool: str
) -> tuple[list[Offer], list[Offer]]:
    """The deployments of the pool that prepares, and of the one that serves."""
    judges = [Offer(promote, serve_pool, recipe), Offer(approve, "approve")]
    handing = {"hand_over": judges[0].full_name}
    blank = Offer(release, prepare_pool, handing)
    if not recipe:
        return [blank, Offer(release, "demo", changed(DEMO, handing))], judges
    recipe = changed(recipe, handing)
    makers = [blank] * _opens_with_demo(client, blank) + [Offer(release, recipe.name or prepare_pool, recipe)]
    if recipe.schedule.cron:
        judges.append(Offer(retest, str(recipe.name), recipe))
        makers.append(Offer(recalibrate, str(recipe.name), recipe, is_scheduled=True))
    return makers, judges


def _opens_with_demo(client: SyncPrefectClient, offer: Offer) -> bool:
    """Whether its form holds the demo, by whose limits a model typed into it would be judged."""
    earlier = find_deployment(client, offer.full_name)
    stored = earlier.parameters.get("recipe", {}) if earlier else {}
    return (stored.get("model"), stored.get("revision"), stored.get("name")) == (DEMO.model, DEMO.revision, None)


def _queue(client: SyncPrefectClient, offer: Offer, pool: str) -> str | None:
    """Keeps two recalibrations of one name apart, on any hosts. A queue counts runs by state, so it needs no lease."""
    if offer.flow not in (recalibrate, retest):
        return None
    name = f"{offer.flow.name}-{offer.name}"
    with suppress(ObjectAlreadyExists):
        client.create_work_queue(name, concurrency_limit=1, work_pool_name=pool)
    return name


def open_variables(template: dict[str, Any]) -> list[str]:
    """The job variables through which a run could name a program."""
    schema = template.get("variables", {})
    names = [
        name
        for name, field in schema.get("properties", {}).items()
        if field.get("type") not in _HARMLESS_TYPES and "enum" not in field
    ]
    takes_any = schema.get("additionalProperties") is not False
    return sorted({*names, "env"} if takes_any else names)


def _exists(client: SyncPrefectClient, pool: str, allow_code: bool) -> bool:
    try:
        template = client.read_work_pool(pool).base_job_template
    except ObjectNotFound:
        return False
    if not allow_code and (names := open_variables(template)):
        raise InputError(
            f"Whoever starts a run on the work pool {pool} can choose what it executes, through the job variables "
            f"{', '.join(names)}. Name a new pool and start its workers afterwards, take those out of its template "
            "and set additionalProperties to false, or accept it with --allow-code."
        )
    return True
