"""What the subcommands' parsers share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, TypeAlias, get_args

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_RECIPE_PREFIX = "recipe:"


def add_command(subparsers: Subparsers, name: str, summary: str, *, json: bool = True) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary)
    if json:
        parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser


def add_override(
    parser: argparse.ArgumentParser, flags: str, key: str, kind: Any, summary: str, **options: Any
) -> None:
    """A flag that sets the recipe's `key`. `kind` is a Literal of choices, `bool`, `names`, or a name for the value."""
    if kind is bool:
        options |= {"action": "store_true", "default": None}
    elif choices := get_args(kind):
        shown = "|".join(choices) if len(choices) <= 4 else "NAME"
        options |= {"choices": choices, "metavar": shown, "type": str.lower}
    elif kind is names:
        options |= {"metavar": "A,B", "type": names}
    else:
        options |= {"metavar": kind, "type": positive if kind == "N" else str}
    parser.add_argument(*flags.split(), dest=_RECIPE_PREFIX + key, help=summary, **options)


def add_vllm_python(parser: argparse.ArgumentParser) -> None:
    """It belongs to the host and names a program, so it travels in the environment and never in a recipe."""
    summary = "the python of vLLM's environment, if not Kiln's own; or set KILN_VLLM_PYTHON"
    parser.add_argument("--vllm-python", metavar="PYTHON", help=summary)


def add_reference_url(parser: argparse.ArgumentParser) -> None:
    """Held-out text is sent there, so it too is the operator's to name, and never a recipe's."""
    summary = "a server of the original, to score the tokens of one without logprobs; or set KILN_REFERENCE_URL"
    parser.add_argument("--reference-url", metavar="URL", help=summary)


def overrides(args: argparse.Namespace) -> dict[str, Any]:
    given = {key: value for key, value in vars(args).items() if value is not None}
    return {key.removeprefix(_RECIPE_PREFIX): value for key, value in given.items() if key.startswith(_RECIPE_PREFIX)}


def positive(text: str) -> int:
    if not (text.isascii() and text.isdecimal()) or len(text) > 18 or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def path(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would take for the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()
