"""The run form opens filled with the demo. What suits only the demo must not stay when another model is typed in."""

from prefect import get_run_logger

from kiln.core.recipe import DEMO, Recipe, changed
from kiln.tasks.permissions import is_from_a_deployment

_DEMO_ONLY = ("revision", "data", "benchmark", "gate")


def without_demo_leftovers(recipe: Recipe) -> Recipe:
    """Each value that is still the demo's gives way to the full default."""
    was_the_demo = recipe.revision == DEMO.revision or recipe.gate == DEMO.gate
    if recipe.model == DEMO.model or not was_the_demo or not is_from_a_deployment():
        return recipe
    demo, full = DEMO.flat(), Recipe(model=recipe.model).flat()
    left = {
        key: full[key]
        for key, value in recipe.flat().items()
        if key.partition(".")[0] in _DEMO_ONLY and value == demo[key] != full[key]
    }
    get_run_logger().info("The model is not the demo's, so these take their full defaults: %s.", ", ".join(left))
    return changed(recipe, left)
