"""`kiln promote`, `kiln approve` and `kiln rollback`: the other ways in which a champion moves."""

import argparse
import json
import sys
from dataclasses import asdict

from kiln.cli.arguments import Subparsers, add_command, add_override, add_vllm_python, overrides, path, positive
from kiln.cli.run import add_benchmark_arguments, add_lineage_arguments, exit_status
from kiln.core import choices
from kiln.core.short_names import SETTINGS


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "promote", "verify, benchmark and promote a bundle that is already prepared")
    parser.add_argument("bundle", help="a bundle, a checkpoint quantized elsewhere, or models:/NAME@candidate")
    parser.add_argument("recipe", nargs="?", type=path, help="its name, serving, benchmark and gate apply")
    add_override(parser, "--model", "model", "MODEL", "the original, if this host did not prepare the bundle")
    add_override(parser, "--name", "name", "NAME", "the name in the model registry")
    add_override(parser, "--target", "target", choices.Target, "for a checkpoint that was quantized elsewhere")
    add_override(parser, "--backend", "serving.backend", choices.BackendChoice, "where to serve")
    for name in ("tool_parser", "reasoning_parser"):
        add_override(parser, f"--{name.replace('_', '-')}", *SETTINGS[name])
    add_benchmark_arguments(parser)
    add_lineage_arguments(parser)
    add_vllm_python(parser)
    parser.set_defaults(handler=_promote)

    parser = add_command(subparsers, "approve", "make the challenger the champion, and record who said so and why")
    parser.add_argument("name", help="the name in the model registry")
    parser.add_argument("--reason", required=True, metavar="TEXT", help="why it should replace the champion")
    parser.add_argument(
        "--version",
        dest="number",
        type=positive,
        metavar="N",
        help="one that waits or was rolled back; default: the challenger",
    )
    parser.add_argument("--by", metavar="WHO", help="default: your user and host")
    parser.set_defaults(handler=_approve)

    parser = add_command(subparsers, "rollback", "make an earlier champion the champion again")
    parser.add_argument("name", help="the name in the model registry")
    parser.add_argument("--to", type=positive, metavar="N", help="the version; default: the one before the champion")
    parser.add_argument("--reason", metavar="TEXT", help="recorded with the version that is rolled back")
    parser.add_argument("--dry-run", action="store_true", help="check and say what would happen, and change nothing")
    parser.set_defaults(handler=_rollback)


def _promote(args: argparse.Namespace) -> int:
    from kiln.api import promote
    from kiln.cli.summary import show_outcome
    from kiln.cli.terminal import Terminal

    with Terminal():
        outcome = promote(args.bundle, args.recipe, **overrides(args))
    show_outcome(outcome, as_json=args.json)
    return exit_status(outcome.verdict)


def _approve(args: argparse.Namespace) -> int:
    from kiln.api.operating import approve

    done = approve(args.name, args.reason, args.by, args.number)
    print(json.dumps(asdict(done) | {"message": done.message}) if args.json else done.message)
    return 0


def _rollback(args: argparse.Namespace) -> int:
    from kiln.api.operating import announce_rollback
    from kiln.api.session import begin
    from kiln.core.errors import KilnError
    from kiln.tasks.registry.rollback import roll_back

    done = roll_back(begin(), args.name, args.to, args.reason, dry_run=args.dry_run)
    print(json.dumps(asdict(done) | {"message": done.message}) if args.json else done.message, flush=True)
    if done.rolled_back and not done.dry_run:
        try:
            announce_rollback(done.name, done.message, done.reason)
        except KilnError as error:
            print(f"Warning: the rollback is done, but no event tells of it. {error}", file=sys.stderr)
    return 0
