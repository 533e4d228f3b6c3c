"""`kiln export`: write what a serving team needs for a version."""

import argparse
import json
from dataclasses import asdict
from typing import get_args

from kiln.cli.arguments import Subparsers, add_command, path
from kiln.core.choices import ExportBackend
from kiln.core.errors import for_terminal


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "export", "write Kubernetes files, a compose file and a script for a version")
    parser.epilog = "Arguments after -- go to vLLM, in place of those that were judged."
    parser.add_argument("model", help="models:/NAME@champion or models:/NAME/VERSION")
    parser.add_argument("-o", "--output", type=path, required=True, metavar="DIR", help="a new folder, or an export")
    parser.add_argument("--weights", metavar="DIR|s3://PREFIX", help="also copy the weights there, and verify them")
    parser.add_argument("--image", help="Intel's vLLM image for your hosts' driver")
    parser.add_argument("--license", metavar="ID", help="for the weights' card; default: that of the source's card")
    parser.add_argument(
        "--backend", choices=get_args(ExportBackend), default="hpu", help="emulated writes a script that needs no card"
    )
    parser.add_argument("--buckets", type=path, metavar="FILE", help="default: those that it was judged with")
    parser.set_defaults(handler=_export)


def _export(args: argparse.Namespace) -> int:
    from kiln.api import export
    from kiln.cli.terminal import Terminal

    options = {name: getattr(args, name) for name in ("weights", "image", "license", "backend", "buckets")}
    with Terminal():
        done = export(args.model, args.output, extra_flags=args.passed_on, **options)
    if args.json:
        print(json.dumps(asdict(done), indent=2, default=str))
        return 0
    print(f"Version {done.version} of {done.name} is exported to {done.folder}, for {done.cards} card(s).")
    print(
        f"Its weights are in {done.weights}." if done.weights else "Its weights were not copied; --weights does that."
    )
    for note in done.notes:
        print(for_terminal(f"Note: {note}", None))
    print("README.md there says how to start it.")
    return 0
