"""Offer the flows as deployments: on Kiln's own servers, or on the user's work pools."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from kiln.api.session import begin
from kiln.api.settings import load_recipe
from kiln.core.drift.schedule import check_schedule
from kiln.core.errors import InputError
from kiln.core.recipe import Recipe
from kiln.core.secrets import without_login
from kiln.serving.process.ports import claim_port
from kiln.tasks.servers import addresses
from kiln.tasks.servers.exposure import check_exposure, public_name
from kiln.tasks.servers.kept_server import KeptServer
from kiln.tasks.servers.mlflow_server import start_mlflow
from kiln.tasks.servers.prefect_server import BOOT_TIMEOUT_S, migration_lock, start_prefect

log = logging.getLogger(__name__)


def run_servers(
    recipe_files: list[Path],
    host: str,
    prefect_port: int,
    mlflow_port: int,
    *,
    allow_code: bool,
    on_ready: Callable[[dict[str, str], list[Recipe], dict[str, str]], None],
) -> None:
    """Start both UIs and take runs, until Ctrl-C. `on_ready` gets their addresses, the schedules, and the paused."""
    home, recipes, webhook = begin(), _scheduled(recipe_files), addresses.take_webhook_url()
    own_prefect, own_mlflow = not addresses.users_prefect(), not os.environ.get(addresses.MLFLOW_VARIABLE)
    check_exposure(host, prefect=own_prefect, mlflow=own_mlflow)
    if prefect_port == mlflow_port:
        raise InputError(f"Prefect and MLflow cannot share port {mlflow_port}. Give each its own.")
    if allow_code:
        os.environ["KILN_ALLOW_CODE"] = "1"
    with suppress(KeyboardInterrupt), addresses.sole_announcer(home), ExitStack() as stack:
        prefect = mlflow = None
        for is_own, port in ((own_prefect, prefect_port), (own_mlflow, mlflow_port)):
            if is_own:
                claim_port(port, host)
        log.info("Starting Prefect and MLflow.")
        with migration_lock(home):
            if own_prefect:
                start = partial(start_prefect, home, prefect_port, with_ui=True, host=host)
                prefect = stack.enter_context(KeptServer(start))
            from kiln.tasks.runtime.tracking import mlflow_client

            store = mlflow_client(home)  # creates the tables, under the lock that runs respect
            if own_mlflow:
                mlflow = stack.enter_context(KeptServer(partial(start_mlflow, home, mlflow_port, host)))
            from kiln.flows.deployments import offer_deployments, take_runs
            from kiln.tasks.runtime.abandoned import close_abandoned
            from kiln.tasks.runtime.heartbeats import watch_heartbeats
            from kiln.tasks.runtime.notifications import set_webhook

            servers = [kept for kept in (prefect, mlflow) if kept]
            for kept in servers:
                kept.server.wait_until_ready(BOOT_TIMEOUT_S)
        site = f"http://{public_name(host)}"
        own = addresses.Addresses(
            f"{prefect.server.launch.url}/api" if prefect else None,
            f"{site}:{mlflow_port}" if mlflow else None,
            f"{site}:{prefect_port}" if prefect else None,
        )
        addresses.announce(home, own)
        found = addresses.find_addresses(home)
        if webhook or own_prefect:  # on a shared server, another `kiln up` may have set one
            set_webhook(webhook)
        watch_heartbeats()
        runners, paused = offer_deployments(recipes, sole=own_prefect)
        close_abandoned(home, store)  # now that the webhook will hear of it
        on_ready({"prefect": found.prefect_site, "mlflow": without_login(str(found.mlflow))}, recipes, paused)
        take_runs(runners, [kept.keep_alive for kept in servers])


def deploy(
    recipe: Recipe | None, origin: str, prepare_pool: str, serve_pool: str, *, allow_code: bool
) -> tuple[dict[str, str], list[str]]:
    """Returns each deployment's pool, and those that are paused. `origin` names the recipe in errors."""
    webhook = addresses.take_webhook_url()
    if recipe and recipe.schedule.cron:
        check_schedule(recipe, origin, runs_here=False)
    addresses.bypass_proxy_for_loopback()
    if not (url := addresses.users_prefect()):
        raise InputError(f"Set {addresses.PREFECT_VARIABLE} to the Prefect server that the pools' workers use.")
    from prefect.exceptions import PrefectHTTPStatusError

    from kiln.flows.pools import deploy_to_pools
    from kiln.tasks.runtime.heartbeats import watch_heartbeats
    from kiln.tasks.runtime.notifications import set_webhook

    try:
        pools, paused = deploy_to_pools(recipe, prepare_pool, serve_pool, allow_code=allow_code)
        watch_heartbeats()
        if webhook:
            set_webhook(webhook)
    except PrefectHTTPStatusError as error:
        if error.response.status_code not in (401, 403):
            raise
        raise InputError(
            f"Prefect at {without_login(url)} refused the login. Set PREFECT_API_AUTH_STRING or PREFECT_API_KEY."
        ) from None
    return pools, paused


def _scheduled(paths: list[Path]) -> list[Recipe]:
    recipes: dict[str | None, Recipe] = {}
    for file in paths:
        recipe = load_recipe(file)
        if not (recipe.schedule.cron or recipe.schedule.traffic):
            log.warning("Warning: %s has no schedule, so nothing is deployed for it.", file)
            continue
        check_schedule(recipe, str(file))
        if recipes.setdefault(recipe.name, recipe) != recipe:
            raise InputError(f"{file}: another recipe has the name {recipe.name} too. Give each its own.")
    return list(recipes.values())
