"""Stage `register`: make a bundle that passed the gate the champion. Stage `hand-over`: have other hosts judge it."""

import logging
from typing import Any

from kiln.core.files import fingerprint
from kiln.core.recipe import Recipe, changed
from kiln.tasks.champion import RETESTED_TAG
from kiln.tasks.notifications import announce
from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.promotion import add_version, promote_over
from kiln.tasks.registry import (
    CANDIDATE,
    Release,
    champion_number,
    copy_to_registry,
    find_version,
    is_stored_whole,
)
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage

log = logging.getLogger(__name__)

TESTS_TAG = "kiln.tests_key"


def register_champion(plan: Plan, bundle: Bundle) -> Release:
    """Whichever version is the champion now."""
    client = current_run().tracker.client
    while not (release := register_over(plan, bundle, champion_number(client, plan.name))):
        pass
    return release


@stage("register")
def register_over(plan: Plan, bundle: Bundle, rival: int | None) -> Release | None:
    """None if the champion is no longer `rival`, the version that the bundle was judged against."""
    assert plan.engine, "a plan that serves has an engine"
    run = current_run()
    client = run.tracker.client
    tags = _identity(plan, bundle) | {"kiln.backend": plan.backend, "kiln.engine": plan.engine.software}
    champion = find_version(client, plan.name)
    release: Release | None
    if champion and tags.items() <= champion.tags.items() and is_stored_whole(run.home, champion):
        run.cached, release = True, Release(plan.name, int(champion.version))
        if champion.tags.get(TESTS_TAG) != (tests := tests_key(plan.recipe)):
            client.set_model_version_tag(plan.name, champion.version, RETESTED_TAG, run.tracker.run_id)
            client.set_model_version_tag(plan.name, champion.version, TESTS_TAG, tests)
    else:
        if champion and not plan.recipe.name and champion.tags.get("kiln.model") != plan.source.model:
            earlier = champion.tags.get("kiln.model")
            log.warning("%s was made from %s until now. Use --name to keep two models apart.", plan.name, earlier)
        if champion and (champion.tags.get("kiln.backend"), plan.backend) == ("hpu", "cpu"):
            log.warning("The champion had passed on a Gaudi. To keep it so, set gate.require_backend to hpu.")
        run.progress(0, 0, "copying the bundle to the registry")
        tags |= {"kiln.hardware": plan.engine.hardware, TESTS_TAG: tests_key(plan.recipe)}
        if not (release := promote_over(run.tracker, plan.name, bundle.folder, tags, rival)):
            log.info("Another run has moved the champion meanwhile. The candidate must meet the new one.")
            return None
        news = f"Version {release.version} is the champion; it passed on {plan.backend}."
        announce("promoted", plan.name, news, run.tracker.run_id)
    run.tracker.tags({"kiln.model_version": release.version})
    return release


@stage("hand-over")
def hand_over(plan: Plan, bundle: Bundle) -> str:
    """The bundle travels through the registry. Returns the id of the flow run that will judge it."""
    from prefect.deployments import run_deployment

    run, deployment = current_run(), str(plan.recipe.hand_over)
    run.progress(0, 0, "copying the bundle to the registry")
    tags = _identity(plan, bundle)
    waiting = find_version(run.tracker.client, plan.name, CANDIDATE)
    if not (waiting and tags.items() <= waiting.tags.items() and is_stored_whole(run.home, waiting)):
        copy = copy_to_registry(run.tracker, plan.name, bundle.folder, tags)
        waiting = add_version(run.tracker, plan.name, copy, tags, CANDIDATE)
    address = f"models:/{plan.name}/{waiting.version}"
    recipe = changed(plan.recipe, {"name": plan.name, "hand_over": None, "output": None, "workers": 1})
    parameters = {"bundle": address, "recipe": recipe.model_dump(mode="json")}
    started: Any = run_deployment(deployment, parameters=parameters, timeout=0, as_subflow=False)
    run.tracker.tags({"kiln.handed_over": address, "kiln.handed_over_to": str(started.id)})
    log.info("%s waits for the deployment %s, as run %s.", address, deployment, started.name)
    return str(started.id)


def tests_key(recipe: Recipe) -> str:
    """Of what decides a verdict, though not the bundle."""
    passing = {"serving": {"port", "boot_timeout_s", "backend"}, "benchmark": {"fresh_source", "reuse"}}
    return fingerprint(
        recipe.model_dump(mode="json", include={"serving", "benchmark", "gate"}, exclude=passing, exclude_defaults=True)
    )


def _identity(plan: Plan, bundle: Bundle) -> dict[str, str]:
    return {
        "kiln.build_key": bundle.manifest.build_key,
        "kiln.model": plan.source.model,
        "kiln.target": plan.scheme.target,
    }
