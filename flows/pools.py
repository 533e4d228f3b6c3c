"""Deployments on two work pools: one prepares bundles, and hands them through the registry to one that serves."""

from typing import Any

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from kiln.core.errors import InputError
from kiln.core.recipe import Recipe, changed
from kiln.flows.promote import promote
from kiln.flows.recalibrate import recalibrate
from kiln.flows.release import release
from kiln.flows.retest import retest
from kiln.tasks.notifications import TAG

# Job variables are fields of the run form. Prefect's own template has the command and the environment among them,
# and merges in an `env` that no template declares, unless undeclared variables are refused.
PROCESS_TEMPLATE: dict[str, Any] = {
    "job_configuration": {"stream_output": True},
    "variables": {"type": "object", "properties": {}, "additionalProperties": False},
}
_HARMLESS_TYPES = ("integer", "number", "boolean")


def deploy_to_pools(recipe: Recipe, prepare_pool: str, serve_pool: str, *, allow_code: bool = False) -> dict[str, str]:
    """Creates pools that are missing. Returns each deployment's name, with its pool."""
    with get_client(sync_client=True) as client:
        missing = [pool for pool in dict.fromkeys([prepare_pool, serve_pool]) if not _exists(client, pool, allow_code)]
        for pool in missing:
            client.create_work_pool(WorkPoolCreate(name=pool, type="process", base_job_template=PROCESS_TEMPLATE))
    judges = [_deploy(promote, serve_pool, serve_pool, recipe)]
    recipe = changed(recipe, {"hand_over": judges[0]})
    makers = [_deploy(release, recipe.name or prepare_pool, prepare_pool, recipe)]
    if recipe.schedule.cron:
        name, schedule = str(recipe.name), Cron(recipe.schedule.cron, timezone=recipe.schedule.timezone)
        judges.append(_deploy(retest, name, serve_pool, recipe, concurrency_limit=1))
        makers.append(_deploy(recalibrate, name, prepare_pool, recipe, schedule=schedule, concurrency_limit=1))
    return dict.fromkeys(makers, prepare_pool) | dict.fromkeys(judges, serve_pool)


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


def _deploy(flow: Any, name: str, pool: str, recipe: Recipe, **options: Any) -> str:
    """By module path: workers import the Kiln that is installed, and fetch no code."""
    RunnerDeployment.from_flow(
        flow,
        name,
        parameters={"recipe": recipe.model_dump(mode="json")},
        work_pool_name=pool,
        entrypoint_type=EntrypointType.MODULE_PATH,
        tags=[TAG],
        **options,
    ).apply()
    return f"{flow.name}/{name}"
