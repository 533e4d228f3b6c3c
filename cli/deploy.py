"""`kiln deploy`: register the flows on Prefect work pools, so that CPU hosts prepare and Gaudi hosts serve."""

import argparse
import json
import re
import sys

from kiln.cli.arguments import Subparsers, add_command, path


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "deploy", "have one Prefect work pool prepare bundles, and another serve them")
    parser.epilog = (
        "A pool that does not exist is created, for process workers. KILN_WEBHOOK_URL works as for `kiln up`."
    )
    parser.add_argument("recipe", nargs="?", type=path, help="fills the run form; default: an empty form, and the demo")
    for flag, summary in (("--prepare-pool", "measures and prepares"), ("--serve-pool", "benchmarks and promotes")):
        parser.add_argument(flag, required=True, type=_pool_name, metavar="POOL", help=f"the pool that {summary}")
    summary = "accept a pool whose job variables let a run choose its command, image or environment"
    parser.add_argument("--allow-code", action="store_true", help=summary)
    parser.set_defaults(handler=_deploy)


def _pool_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", text, re.ASCII) or text.lower().startswith("prefect"):
        raise argparse.ArgumentTypeError(
            f"{text!r} cannot name a pool: use letters, digits, - _ and ., and do not begin with 'prefect'"
        )
    return text


def _deploy(args: argparse.Namespace) -> int:
    from kiln.api import load_recipe
    from kiln.api.deploying import deploy

    recipe = load_recipe(args.recipe) if args.recipe else None
    pools, paused = deploy(recipe, str(args.recipe), args.prepare_pool, args.serve_pool, allow_code=args.allow_code)
    if recipe and not recipe.target:
        print("The recipe has no target. A host without cards will prepare for gaudi2.", file=sys.stderr)
    lines = [f"{name} runs on: prefect worker start --pool {pool} --limit 1" for name, pool in pools.items()]
    lines += [f"{name} is paused." for name in paused]
    print(json.dumps({"deployments": pools, "paused": paused}) if args.json else "\n".join(lines))
    return 0
