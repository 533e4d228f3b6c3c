"""Write docs/recipe.md from the recipe's model: `.venv/bin/python tests/support/recipe_page.py`."""

import json
from pathlib import Path

from kiln.cli.main import build_parser
from kiln.core.recipe import Recipe, Section

PAGE = Path(__file__).parents[2] / "docs" / "recipe.md"
OPENING = """\
<!-- Generated from core/recipe.py. To rewrite it: .venv/bin/python tests/support/recipe_page.py -->
# Recipe reference

These are all the keys of [a recipe](running.md#the-recipe). Each heading after the first is a section of the YAML
file, under which its keys are indented. A flag of `kiln run` overrides its key. `kiln recipe --model MODEL` prints a
whole recipe to start from.

## Top level
"""
KINDS = {"integer": "A whole number", "number": "A number", "string": "Text", "boolean": "`true`, `false`"}
BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "and below"}


def recipe_page():
    sections = {name: field.annotation for name, field in Recipe.model_fields.items() if is_section(field)}
    parts = [OPENING, table(Recipe, "")]
    for name, section in sections.items():
        parts += [f"## {name}\n", f"{section.__doc__}\n", table(section, f"{name}.")]
    return "\n".join(parts)


def is_section(field):
    return isinstance(field.default, Section)


def table(section, prefix):
    flags, schemas = flags_by_key(), section.model_json_schema()["properties"]
    lines = ["| Key | Meaning | Default | Values | Flag |", "|---|---|---|---|---|"]
    for name, field in section.model_fields.items():
        if not is_section(field):
            cells = f"`{name}`", field.description, default(field), values(schemas[name]), flags.get(prefix + name, "")
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def flags_by_key():
    commands = next(action for action in build_parser()._actions if action.dest == "command")
    actions = commands.choices["run"]._actions
    return {
        action.dest.removeprefix("recipe:"): f"`{action.option_strings[0]}`"
        for action in actions
        if action.option_strings
    }


def default(field):
    if field.is_required():
        return "Required"
    if field.default is None:
        return "Unset"
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def values(schema):
    if "anyOf" in schema:
        return values(next(one for one in schema["anyOf"] if one["type"] != "null"))
    if schema["type"] == "array":
        item = values(schema["items"])
        return "A list of texts" if item == "Text" else f"A list; each is {item.replace('A ', 'a ')}"
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        is_method = "maxabs_hw" in choices
        return "[A method](scales.md#methods)" if is_method else ", ".join(f"`{choice}`" for choice in choices)
    bounds = [f"{words} {schema[key]:,.10g}" for key, words in BOUNDS.items() if key in schema]
    return " ".join([KINDS[schema["type"]], *bounds])


if __name__ == "__main__":
    PAGE.write_text(recipe_page())
