"""Make a recipe from a file, keyword arguments, and data that is held in memory."""

from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from kiln.core.data.in_memory import save_rows
from kiln.core.disk.home import open_home
from kiln.core.errors import InputError
from kiln.core.planning import recipe_file
from kiln.core.recipe import DEMO, DEMO_SUBJECT, Recipe, tag_pairs
from kiln.core.short_names import SETTINGS

RecipeLike = Recipe | str | PathLike[str]

_KEYS = {name: key for name, (key, _, _) in SETTINGS.items()} | {
    "eval_data": "benchmark.source",
    **{name: f"benchmark.{name}" for name in ("profile", "cases", "tasks", "task_data", "task_examples", "task_limit")},
    "max_eval_samples": "benchmark.max_samples",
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
    return _load(recipe, recipe_keys({**(overrides or {}), **settings}, recipe))


def recipe_keys(settings: Mapping[str, Any], recipe: RecipeLike | None) -> dict[str, Any]:
    """Settings under their dotted keys, with paths as text, and rows saved to a file once `recipe` takes the rest."""
    values = {_KEYS.get(name, name): value for name, value in settings.items()}
    values |= {key: fspath(value) for key, value in values.items() if isinstance(value, PathLike)}
    if rows := {key: values[key] for key in _TEXT_KEYS if not isinstance(values.get(key), str | None)}:
        _load(recipe, values | dict.fromkeys(rows, "rows"))  # a mistake must not wait for the rows to be written
        values |= {key: str(save_rows(some, open_home().cache / "given")) for key, some in rows.items()}
    return values


def _load(recipe: RecipeLike | None, values: dict[str, Any]) -> Recipe:
    if isinstance(recipe, str | PathLike | None):
        return recipe_file.load_recipe(None if recipe is None else Path(recipe).expanduser(), values)
    if not isinstance(recipe, Recipe):
        raise InputError(f"A recipe is a Recipe or a file's path, not a {type(recipe).__name__}. Use `load_recipe`.")
    before = recipe.flat()
    changes = [key for key in DEMO_SUBJECT if values.get(key, before[key]) != before[key]]
    if changes and recipe.model == DEMO.model and recipe.gate.max_perplexity_ratio == DEMO.gate.max_perplexity_ratio:
        raise InputError(
            f"That recipe is the demo's, whose limits suit nothing else, and {changes[0]} was changed. "
            "Start from `load_recipe(model=...)`."
        )
    if values.get("tags"):
        values = values | {"tags": [*recipe.tags, *tag_pairs(values["tags"])]}
    return recipe_file.load_recipe(None, before | ({"revision": None} if "model" in changes else {}) | values)
