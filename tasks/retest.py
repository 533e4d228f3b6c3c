"""Whether the champion must be judged again. Only a host that serves can tell, for only it has the engine."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from prefect.deployments import run_deployment
from prefect.exceptions import ObjectNotFound

from kiln.core.errors import InputError
from kiln.core.planning.plan import Plan
from kiln.core.recipe import Recipe, changed
from kiln.serving.plan import plan_engine
from kiln.tasks.register import tests_by_key, tests_key
from kiln.tasks.registry import version_tags
from kiln.tasks.runtime.run import stage
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)


def retest_reasons(plan: Plan, tags: Mapping[str, str]) -> list[str]:
    """Why the champion, whose tags these are, must be judged again."""
    engine = plan_engine(plan)
    if (tags.get("kiln.backend"), tags.get("kiln.engine")) != (engine.backend, engine.software):
        return [f"the engine has changed from {tags.get('kiln.engine')} to {engine.software}"]
    if tags.get(version_tags.TESTS, tests_key(plan)) != tests_key(plan):
        then = json.loads(tags.get(version_tags.TESTS_BY_KEY, "null"))
        keys = sorted({key for key, _ in then.items() ^ tests_by_key(plan).items()}) if then is not None else []
        return ["the recipe's serving, benchmark or gate has changed" + (f": {', '.join(keys)}" if keys else "")]
    return ["it did not pass its last retest"] if version_tags.FAILED_RETEST in tags else []


@stage("hand-over")
def ask_serving_pool(run: TrackedRun, plan: Plan, recipe: Recipe) -> str:
    """Start the flow run that checks the engine, and return its id."""
    deployment = f"retest/{plan.name}"
    recipe = changed(recipe, {"name": plan.name, "target": plan.quant.scheme.target})
    try:
        parameters = {"recipe": recipe.model_dump(mode="json")}
        started: Any = run_deployment(deployment, parameters=parameters, timeout=0, as_subflow=False)
    except ObjectNotFound:
        raise InputError(
            f"The engine cannot be checked: there is no deployment {deployment}. "
            "`kiln deploy` creates it for a recipe with a schedule."
        ) from None
    run.tracker.tags({"kiln.handed_over_to": str(started.id)})
    log.info("The deployment %s will check the engine, as run %s.", deployment, started.name)
    return str(started.id)
