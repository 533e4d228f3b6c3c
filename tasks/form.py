"""The run form opens filled with the demo. What suits only the demo must not stay when another model is typed in."""

from prefect import get_client, get_run_logger
from prefect.runtime import deployment, flow_run

from kiln.core.recipe import DEMO, Recipe, changed

_DEMO_ONLY = ("revision", "data", "benchmark", "gate")


def without_demo_leftovers(recipe: Recipe) -> Recipe:
    """Each value that is still the demo's gives way to the full default. With few of them, the recipe is a user's."""
    if recipe.model == DEMO.model or not _form_opened_with_demo():
        return recipe
    given, full = recipe.flat(), Recipe(model=recipe.model).flat()
    own = {
        key: value for key, value in DEMO.flat().items() if key.partition(".")[0] in _DEMO_ONLY and value != full[key]
    }
    left = {key: full[key] for key, value in own.items() if given[key] == value}
    if 3 * len(left) < len(own):
        return recipe
    get_run_logger().info("The model is not the demo's, so these take their full defaults: %s.", ", ".join(left))
    return changed(recipe, left)


def _form_opened_with_demo() -> bool:
    """Not so for a child run, or for a deployment that the operator has given a recipe."""
    if not deployment.id or flow_run.parent_flow_run_id:
        return False
    with get_client(sync_client=True) as client:
        stored = client.read_deployment(deployment.id).parameters
    return bool(stored.get("recipe", {}).get("model", DEMO.model) == DEMO.model)
