"""`kiln promote` and `kiln rollback`: the two other ways in which a champion moves."""

import argparse
import json
from dataclasses import asdict

from kiln.cli.arguments import Subparsers, add_command, add_override, add_vllm_python, overrides, path
from kiln.cli.run import add_benchmark_arguments, exit_status
from kiln.core import choices


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "promote", "verify, benchmark and promote a bundle that is already prepared")
    parser.add_argument("bundle", help="a bundle's folder, or an address such as models:/NAME@candidate")
    parser.add_argument("recipe", nargs="?", type=path, help="its name, serving, benchmark and gate apply")
    add_override(parser, "--model", "model", "MODEL", "the original, if it is not where the manifest says")
    add_override(parser, "--name", "name", "NAME", "the name in the model registry")
    add_override(parser, "--backend", "serving.backend", choices.BackendChoice, "where to serve")
    add_benchmark_arguments(parser)
    add_vllm_python(parser)
    parser.set_defaults(handler=_promote)

    parser = add_command(subparsers, "rollback", "make the champion before the present one the champion again")
    parser.add_argument("name", help="the name in the model registry")
    parser.set_defaults(handler=_rollback)


def _promote(args: argparse.Namespace) -> int:
    from kiln.cli.flow_runner import flow_session
    from kiln.core.recipe import DEMO, Recipe
    from kiln.core.recipe_file import load_recipe

    def settled() -> Recipe:
        from kiln.tasks.prepared import find_prepared

        prepared = find_prepared(args.bundle)
        source = prepared.manifest.source
        default = DEMO if source.model == DEMO.model else Recipe(model=str(source.model))
        return prepared.settle(load_recipe(args.recipe, overrides(args), default))

    with flow_session(settled) as session:
        from kiln.flows.promote import promote

        outcome = session.run(promote, args.bundle, session.plan.recipe)

    from kiln.cli.summary import show_outcome

    show_outcome(outcome, session.home, as_json=args.json)
    return exit_status(outcome.verdict)


def _rollback(args: argparse.Namespace) -> int:
    from kiln.tasks.addresses import bypass_proxy_for_loopback
    from kiln.tasks.home import open_home
    from kiln.tasks.rollback import roll_back

    bypass_proxy_for_loopback()
    done = roll_back(open_home(), args.name)
    text = (
        f"Version {done.version} of {done.name} is the champion again, in place of version {done.rolled_back}. "
        f"It passed on the {done.backend} backend. Restart its servers to serve it."
    )
    print(json.dumps(asdict(done)) if args.json else text)
    return 0
