"""`kiln drift` and `kiln recalibrate`: by hand, what a schedule does."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from kiln.cli.arguments import Subparsers, add_command, add_override, add_vllm_python, overrides, path
from kiln.cli.run import exit_status
from kiln.core import choices

if TYPE_CHECKING:
    from kiln.core.drift.judgement import Drift
    from kiln.core.recipe import Schedule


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
    from kiln.api.operating import find_drift
    from kiln.cli.terminal import Terminal

    with Terminal():
        schedule, traffic, drift = find_drift(args.model, overrides(args))
    notes = traffic.notes + (drift.notes if drift else [f"Drift needs {schedule.min_requests} different requests."])
    if args.json:
        facts = {"drifted": bool(drift.reasons) if drift else None, "requests": traffic.requests}
        print(json.dumps(facts | (asdict(drift) if drift else {}) | {"notes": notes}, indent=2))
        return 0
    headline = "No traffic to go by" if not drift else "DRIFTED" if drift.reasons else "No drift"
    print(f"{headline}: {traffic.requests:,} requests in the last {schedule.window_hours:g} hours")
    for line in (*(drift.reasons if drift else ()), *notes):
        print(f"  {line}")
    _show_layers(drift, schedule)
    return 0


def _recalibrate(args: argparse.Namespace) -> int:
    from kiln.api import load_recipe
    from kiln.api.operating import recalibrate
    from kiln.cli.summary import show_outcome
    from kiln.cli.terminal import Terminal

    with Terminal():
        result = recalibrate(load_recipe(args.recipe, overrides(args)), force=args.force)
    if args.json:
        print(json.dumps(asdict(result), indent=2, default=str))
    else:
        print(f"\n{result.action.upper()}: {'; '.join(result.reasons)}")
        if result.outcome:
            show_outcome(result.outcome, as_json=False)
    return exit_status(result.outcome.verdict if result.outcome else None)


def _show_layers(drift: Drift | None, limits: Schedule) -> None:
    from kiln.cli.terminal import print_table
    from kiln.core.drift.judgement import drift_table

    if drift and drift.layers:
        print_table(drift_table(drift, limits))
