"""`kiln up`: the Prefect and MLflow UIs, and the deployments that runs are started from."""

from __future__ import annotations

import argparse
import json
import os
import sys
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.cli.arguments import Subparsers, add_command, add_vllm_python, path, positive
from kiln.core.errors import InputError
from kiln.core.secrets import without_login

if TYPE_CHECKING:
    from kiln.core.recipe import Recipe


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "up", "start the Prefect and MLflow UIs, and take runs and schedules")
    parser.epilog = "With KILN_WEBHOOK_URL set, what happens to each release is posted there."
    parser.add_argument("recipes", nargs="*", type=path, metavar="RECIPE", help="recipes with a name and a schedule")
    parser.add_argument("--prefect-port", type=positive, default=4200, metavar="N", help="default: 4200")
    parser.add_argument("--mlflow-port", type=positive, default=5000, metavar="N", help="default: 5000")
    parser.add_argument("--host", default="127.0.0.1", help="beyond loopback, both servers need a login")
    parser.add_argument("--allow-code", action="store_true", help="let the form pass vLLM flags that can run code")
    add_vllm_python(parser)
    parser.set_defaults(handler=_up)


def _up(args: argparse.Namespace) -> int:
    from kiln.core.disk.home import open_home
    from kiln.serving.process.server import claim_port
    from kiln.tasks.servers import addresses
    from kiln.tasks.servers.exposure import check_exposure, public_name
    from kiln.tasks.servers.kept_server import KeptServer
    from kiln.tasks.servers.mlflow_server import start_mlflow
    from kiln.tasks.servers.prefect_server import BOOT_TIMEOUT_S, migration_lock, start_prefect

    home, recipes, webhook = open_home(), _scheduled(args.recipes), addresses.take_webhook_url()
    addresses.bypass_proxy_for_loopback()
    own_prefect, own_mlflow = not addresses.users_prefect(), not os.environ.get(addresses.MLFLOW_VARIABLE)
    check_exposure(args.host, prefect=own_prefect, mlflow=own_mlflow)
    if args.prefect_port == args.mlflow_port:
        raise InputError(f"Prefect and MLflow cannot share port {args.mlflow_port}. Give each its own.")
    if args.allow_code:
        os.environ["KILN_ALLOW_CODE"] = "1"
    with suppress(KeyboardInterrupt), addresses.sole_announcer(home), ExitStack() as stack:
        prefect = mlflow = None
        for is_own, port in ((own_prefect, args.prefect_port), (own_mlflow, args.mlflow_port)):
            if is_own:
                claim_port(port, args.host)
        print("Starting Prefect and MLflow.", file=sys.stderr)
        with migration_lock(home):
            if own_prefect:
                start = partial(start_prefect, home, args.prefect_port, with_ui=True, host=args.host)
                prefect = stack.enter_context(KeptServer(start))
            from kiln.tasks.runtime.tracking import mlflow_client

            store = mlflow_client(home)  # creates the tables, under the lock that runs respect
            if own_mlflow:
                mlflow = stack.enter_context(KeptServer(partial(start_mlflow, home, args.mlflow_port, args.host)))
            from kiln.flows.deployments import offer_deployments, take_runs
            from kiln.tasks.runtime.abandoned import close_abandoned
            from kiln.tasks.runtime.heartbeats import watch_heartbeats
            from kiln.tasks.runtime.notifications import set_webhook

            servers = [kept for kept in (prefect, mlflow) if kept]
            for kept in servers:
                kept.server.wait_until_ready(BOOT_TIMEOUT_S)
        site = f"http://{public_name(args.host)}"
        own = addresses.Addresses(
            f"{prefect.server.launch.url}/api" if prefect else None,
            f"{site}:{args.mlflow_port}" if mlflow else None,
            f"{site}:{args.prefect_port}" if prefect else None,
        )
        addresses.announce(home, own)
        found = addresses.find_addresses(home)
        if webhook or own_prefect:  # on a shared server, another `kiln up` may have set one
            set_webhook(webhook)
        watch_heartbeats()
        runners, paused = offer_deployments(recipes, sole=own_prefect)
        close_abandoned(home, store)  # now that the webhook will hear of it
        _show({"prefect": found.prefect_site, "mlflow": without_login(str(found.mlflow))}, recipes, paused, args.json)
        take_runs(runners, [kept.keep_alive for kept in servers])
    return 0


def _scheduled(paths: list[Path]) -> list[Recipe]:
    if not paths:
        return []
    from kiln.core.drift.schedule import check_schedule
    from kiln.core.planning.recipe_file import load_recipe

    recipes: dict[str | None, Recipe] = {}
    for file in paths:
        recipe = load_recipe(file)
        if not (recipe.schedule.cron or recipe.schedule.traffic):
            print(f"Warning: {file} has no schedule, so nothing is deployed for it.", file=sys.stderr)
            continue
        check_schedule(recipe, str(file))
        if recipes.setdefault(recipe.name, recipe) != recipe:
            raise InputError(f"{file}: another recipe has the name {recipe.name} too. Give each its own.")
    return list(recipes.values())


def _show(pages: dict[str, str], recipes: list[Recipe], paused: dict[str, str], as_json: bool) -> None:
    lines = [f"Prefect  {pages['prefect']}", f"MLflow   {pages['mlflow']}"]
    for one in recipes:
        if (name := f"recalibrate/{one.name}") not in paused:
            lines.append(f"Schedule {name}: {one.schedule.cron} ({one.schedule.timezone})")
    lines += [f"Paused   {name}: {reason}" for name, reason in paused.items()]
    shown = json.dumps({**pages, "paused": list(paused)}) if as_json else "\n".join([*lines, "Ctrl-C stops both."])
    print(shown, flush=True)
