"""`kiln prune`: free disk, but never of a champion or the one before it."""

import argparse
import json
from dataclasses import asdict

from kiln.cli.arguments import Subparsers, add_command, positive


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "prune", "delete old bundles, caches and logs, and old versions of named models")
    parser.add_argument("names", nargs="*", metavar="NAME", help="models whose old versions leave the registry too")
    parser.add_argument("--days", type=_days, default=30, metavar="N", help="keep what is younger (default: 30)")
    parser.add_argument("--dry-run", action="store_true", help="list it, and delete nothing")
    parser.set_defaults(handler=_prune)


def _days(text: str) -> int:
    return 0 if text == "0" else positive(text)


def _prune(args: argparse.Namespace) -> int:
    from kiln.api.session import begin
    from kiln.tasks.registry.pruning import prune

    home = begin()
    pruned = prune(home, args.days, args.names, dry_run=args.dry_run)
    if args.json:
        print(json.dumps(asdict(pruned) | {"dry_run": args.dry_run}, indent=2, default=str))
        return 0
    verb = "Would delete" if args.dry_run else "Deleted"
    for path in pruned.paths if args.dry_run else ():
        print(path)
    print(f"{verb} {len(pruned.paths)} entries under {home.root}, {pruned.local_bytes / 1e9:.2f} GB.")
    if args.names:
        print(f"{verb} from the registry: {', '.join(pruned.versions) or 'nothing'}.")
    if pruned.copies:
        print(f"{verb} from MLflow, as no version has them: {', '.join(pruned.copies)}.")
    if pruned.in_use:
        print(f"Kept while in use, as by `kiln serve`: {', '.join(pruned.in_use)}.")
    print(f"Protected: {', '.join(pruned.kept) or 'nothing, as there is no champion'}.")
    return 0
