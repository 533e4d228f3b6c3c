"""Make a recipe from a file, keyword arguments, and data that is held in memory."""

from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from kiln.core.data.in_memory import save_rows
from kiln.core.disk.home import open_home
from kiln.core.errors import InputError
from kiln.core.planning import recipe_file
from kiln.core.recipe import Recipe
from kiln.core.short_names import SETTINGS

RecipeLike = Recipe | str | PathLike[str]

_KEYS = {name: key for name, (key, _, _) in SETTINGS.items()} | {
    "eval_data": "benchmark.source",
    **{name: f"benchmark.{name}" for name in ("profile", "tasks", "task_data", "task_examples", "task_limit")},
}
_TEXT_KEYS = ("data.source", "benchmark.source", "benchmark.fresh_source")


def load_recipe(
    recipe: RecipeLike | None = None, overrides: Mapping[str, Any] | None = None, **settings: Any
) -> Recipe:
    """Read a recipe from a YAML file or a QUANT_CONFIG, or take one that is given, and change some of its keys.

    `overrides` has dotted keys, such as `gate.max_kl`. A setting is a flag of `kiln run`, such as `max_tokens=512`.
    `data` and `eval_data` may be a list of strings or chats, or a `datasets.Dataset`.
    With nothing named, the recipe is the demo.
    """
    values = {_KEYS.get(name, name): value for name, value in {**(overrides or {}), **settings}.items()}
    for key, value in values.items():
        if isinstance(value, PathLike):
            values[key] = fspath(value)
        elif key in _TEXT_KEYS and not isinstance(value, str | None):
            values[key] = str(save_rows(value, open_home().cache / "given"))
    if isinstance(recipe, Recipe):
        replaces_model = values.get("model", recipe.model) != recipe.model
        return recipe_file.load_recipe(None, recipe.flat() | ({"revision": None} if replaces_model else {}) | values)
    if not isinstance(recipe, str | PathLike | None):
        raise InputError(f"A recipe is a Recipe or a file's path, not a {type(recipe).__name__}. Use `load_recipe`.")
    return recipe_file.load_recipe(None if recipe is None else Path(recipe).expanduser(), values)
