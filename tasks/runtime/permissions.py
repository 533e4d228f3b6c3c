"""What a run may ask for when it comes from Prefect's form or API, where whoever can reach the server fills it in."""

import os

from prefect import get_client
from prefect.runtime import deployment, flow_run

from kiln.core.errors import InputError
from kiln.core.recipe import DEMO, DEMO_SUBJECT, Recipe
from kiln.serving.flags import risky_flags

ALLOW_VARIABLE = "KILN_ALLOW_CODE"


def is_from_a_deployment() -> bool:
    """Whether a deployment started this run, or the run whose subflow it is."""
    return bool(deployment.id or flow_run.parent_deployment_id)


def check_permitted(recipe: Recipe) -> None:
    if deployment.id and deployment.name == "demo":
        _check_stays_demo(recipe)
    if not is_from_a_deployment() or os.environ.get(ALLOW_VARIABLE) == "1":
        return
    if refused := risky_flags(recipe.serving.extra_flags):
        raise InputError(
            f"serving.extra_flags has {refused[0]}, and from Prefect only flags that cannot run code are taken. "
            f"Remove it, or have the operator start `kiln up --allow-code` (for workers: {ALLOW_VARIABLE}=1)."
        )


def _check_stays_demo(recipe: Recipe) -> None:
    """Refuse another model under the demo's limits. An operator's own recipe may be named demo too."""
    with get_client(sync_client=True) as client:
        stored = client.read_deployment(deployment.id).parameters.get("recipe", {})
    given, demo = recipe.flat(), DEMO.flat()
    is_demo = (stored.get("model"), stored.get("name")) == (DEMO.model, None)
    if is_demo and (other := [key for key in DEMO_SUBJECT if given[key] != demo[key]]):
        raise InputError(
            f"This deployment runs the demo, under limits that suit only the demo, and {other[0]} was changed. "
            "For your own model or data, start release/release, or the deployment of your recipe."
        )
