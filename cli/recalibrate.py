"""`kiln drift` and `kiln recalibrate`: by hand, what a schedule does."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.cli.arguments import Subparsers, add_command, add_override, add_vllm_python, overrides, path
from kiln.cli.run import exit_status
from kiln.core import choices
from kiln.core.errors import InputError

if TYPE_CHECKING:
    from kiln.core.drift.judgement import Drift


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "drift", "measure fresh traffic against a champion's scales")
    parser.add_argument("model", help="a name in the registry, a models:/ address, a bundle, or a recipe with a name")
    _add_traffic_arguments(parser)
    add_override(parser, "--device", "measure.device", choices.DeviceChoice, "where to measure")
    parser.set_defaults(handler=_drift)

    parser = add_command(subparsers, "recalibrate", "check for drift, and release or retest if there is a reason")
    parser.add_argument("recipe", type=path, help="a recipe with schedule.traffic")
    parser.add_argument("--force", action="store_true", help="release without a reason, even after a rollback")
    _add_traffic_arguments(parser)
    add_vllm_python(parser)
    parser.set_defaults(handler=_recalibrate)


def _add_traffic_arguments(parser: argparse.ArgumentParser) -> None:
    add_override(parser, "--traffic --data", "schedule.traffic", "LOGS", "a file, a folder or an s3:// prefix")
    add_override(parser, "--window-hours", "schedule.window_hours", "HOURS", "how far back to look; default: a week")


def _drift(args: argparse.Namespace) -> int:
    from kiln.cli.terminal import Terminal
    from kiln.core.bundle.origins import traffic_folder
    from kiln.core.disk.home import open_home
    from kiln.core.drift.logs import check_traffic
    from kiln.core.drift.traffic import read_traffic
    from kiln.core.host.accelerators import choose_device
    from kiln.core.planning.recipe_file import load_recipe
    from kiln.core.recipe import Recipe
    from kiln.tasks.drift_check import check_drift
    from kiln.tasks.registry.versions import fetch_bundle
    from kiln.tasks.servers.addresses import bypass_proxy_for_loopback

    given, home = Path(args.model).expanduser(), open_home()
    recipe = load_recipe(given if given.is_file() else None, overrides(args), Recipe(model=args.model))
    schedule, name = recipe.schedule, recipe.name if given.is_file() else args.model
    if not (schedule.traffic and name):
        raise InputError("Drift needs a model's name and its traffic. Give --traffic, or a recipe with both.")
    check_traffic(schedule.traffic)
    bypass_proxy_for_loopback()
    address = name if name.startswith("models:") else f"models:/{name}" + "@champion" * (not set("/@") & set(name))
    bundle = given if given.is_dir() else fetch_bundle(home, address)[1]
    with Terminal() as terminal:
        most, drift = max(schedule.drift_samples, schedule.min_requests), None
        traffic = read_traffic(
            schedule.traffic,
            schedule.window_hours,
            most,
            traffic_folder(home),
            progress=terminal.progress,
            least=schedule.min_requests,
        )
        if len(traffic.rows) >= schedule.min_requests:
            device = choose_device(recipe.measure.device)
            drift = check_drift(home, bundle, traffic.rows, recipe, device, terminal.progress)

    notes = traffic.notes + (drift.notes if drift else [f"Drift needs {schedule.min_requests} different requests."])
    if args.json:
        facts = {"drifted": bool(drift.reasons) if drift else None, "requests": traffic.requests}
        print(json.dumps(facts | (asdict(drift) if drift else {}) | {"notes": notes}, indent=2))
        return 0
    headline = "No traffic to go by" if not drift else "DRIFTED" if drift.reasons else "No drift"
    print(f"{headline}: {traffic.requests:,} requests in the last {schedule.window_hours:g} hours")
    for line in (*(drift.reasons if drift else ()), *notes):
        print(f"  {line}")
    _show_layers(drift)
    return 0


def _recalibrate(args: argparse.Namespace) -> int:
    from kiln.cli.flow_runner import flow_session
    from kiln.core.drift.logs import check_traffic
    from kiln.core.planning.recipe_file import load_recipe
    from kiln.core.recipe import changed

    recipe = load_recipe(args.recipe, overrides(args))
    if not recipe.schedule.traffic:
        raise InputError(f"{args.recipe} has no schedule.traffic. Add it, or give --traffic.")
    check_traffic(recipe.schedule.traffic)
    with flow_session(changed(recipe, {"until": "plan"})) as session:
        from kiln.flows.recalibrate import recalibrate

        result = session.run(recalibrate, recipe, args.force)

    from kiln.cli.summary import show_outcome

    if args.json:
        print(json.dumps(asdict(result), indent=2, default=str))
    else:
        print(f"\n{result.action.upper()}: {'; '.join(result.reasons)}")
        if result.outcome:
            show_outcome(result.outcome, session.home, as_json=False)
    return exit_status(result.outcome.verdict if result.outcome else None)


def _show_layers(drift: Drift | None) -> None:
    from kiln.cli.terminal import print_table
    from kiln.core.drift.judgement import drift_table

    if drift and drift.layers:
        print_table(drift_table(drift))
