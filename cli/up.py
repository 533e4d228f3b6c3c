"""`kiln up`: the Prefect and MLflow UIs, and the deployments that runs are started from."""

from __future__ import annotations

import argparse
import json
from functools import partial
from typing import TYPE_CHECKING

from kiln.cli.arguments import Subparsers, add_command, add_vllm_python, path, positive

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
    from kiln.api.deploying import run_servers
    from kiln.cli.terminal import plain_log

    plain_log()
    ports, show = (args.prefect_port, args.mlflow_port), partial(_show, as_json=args.json)
    run_servers(args.recipes, args.host, *ports, allow_code=args.allow_code, on_ready=show)
    return 0


def _show(pages: dict[str, str], recipes: list[Recipe], paused: dict[str, str], as_json: bool) -> None:
    lines = [f"Prefect  {pages['prefect']}", f"MLflow   {pages['mlflow']}"]
    for one in recipes:
        if (name := f"recalibrate/{one.name}") not in paused:
            lines.append(f"Schedule {name}: {one.schedule.cron} ({one.schedule.timezone})")
    lines += [f"Paused   {name}: {reason}" for name, reason in paused.items()]
    shown = json.dumps({**pages, "paused": list(paused)}) if as_json else "\n".join([*lines, "Ctrl-C stops both."])
    print(shown, flush=True)
