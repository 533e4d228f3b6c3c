"""`kiln verify`: check a bundle's hashes, completeness and scales."""

import argparse
import json
import sys

from kiln.cli.arguments import Subparsers, add_command, path
from kiln.core.errors import KilnError


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "verify", "check a bundle: hashes, completeness, and every scale")
    parser.add_argument("bundle", type=path, help="the bundle's folder")
    parser.set_defaults(handler=_verify)


def _verify(args: argparse.Namespace) -> int:
    from kiln.api import UnsoundBundle, verify
    from kiln.core.bundle.manifest import read_manifest

    try:
        manifest, problems = verify(args.bundle), []
    except UnsoundBundle as error:
        manifest, problems = read_manifest(args.bundle), list(error.problems)
        print(f"Error: {error}", file=sys.stderr)
    verification = manifest.verification
    if args.json:
        result = {"bundle": str(args.bundle.resolve()), "sound": not problems, "problems": problems}
        print(json.dumps(result | manifest.model_dump(include={"target", "verification"}), indent=2))
    elif not problems:
        gate = f"gate: {verification.verdict}, on {verification.backend}" if verification else "not benchmarked"
        print(f"{args.bundle} is sound: {len(manifest.files)} files, for {manifest.target}; {gate}.")
    return KilnError.exit_status if problems else 0
