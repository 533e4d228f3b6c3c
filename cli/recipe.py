"""`kiln recipe`: print a recipe with every setting explained."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from kiln.cli.arguments import Subparsers, add_command, overrides
from kiln.cli.run import add_recipe_arguments


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "recipe", "print the recipe that `kiln run` would use with these arguments")
    add_recipe_arguments(parser)
    parser.set_defaults(handler=_print_recipe)


def _print_recipe(args: argparse.Namespace) -> int:
    from kiln.api import load_recipe

    recipe = load_recipe(args.recipe, overrides(args))
    print(recipe.model_dump_json(indent=2) if args.json else "\n".join(_lines(recipe, "")))
    return 0


def _lines(section: Any, indent: str) -> Iterator[str]:
    values = section.model_dump(mode="json")
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if hasattr(value, "model_dump"):
            yield f"\n{indent}{name}:  # {value.__doc__}"
            yield from _lines(value, f"{indent}  ")
        else:
            yield f"{indent}{name}: {json.dumps(values[name], ensure_ascii=False)}  # {field.description}"
