"""`kiln sweep` and `kiln compare`: try several recipes, and say what differs between two runs."""

import argparse
import json
import re
from dataclasses import asdict
from typing import Any

from kiln.cli.arguments import Subparsers, add_command, add_vllm_python, names, overrides
from kiln.cli.run import GATE_NOT_PASSED, add_recipe_arguments, exit_status

LEADING = ("quality/kl", "quality/perplexity_ratio", "quality/top1_agreement", "bundle/megabytes")


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "sweep", "try presets, scale methods and KV caches, and name the winner")
    parser.add_argument(
        "--presets", type=names, default="intel,tuned,dynamic", metavar="A,B", help="default: intel, tuned and dynamic"
    )
    parser.add_argument("--scale-methods", type=names, default="", metavar="A,B", help="default: the recipe's")
    parser.add_argument("--kv-caches", type=names, default="", metavar="fp8,bf16", help="default: the recipe's")
    parser.add_argument("--promote", action="store_true", help="make the winner the champion")
    add_recipe_arguments(parser)
    add_vllm_python(parser)
    parser.set_defaults(handler=_sweep)

    parser = add_command(subparsers, "compare", "say what differs between two runs or versions")
    parser.add_argument("runs", nargs=2, metavar="RUN", help="an MLflow run's id, NAME/VERSION or NAME@champion")
    parser.set_defaults(handler=_compare)


def _sweep(args: argparse.Namespace) -> int:
    from kiln.api import load_recipe
    from kiln.api.operating import sweep
    from kiln.cli.summary import show_outcome
    from kiln.cli.terminal import Terminal, print_table

    with Terminal():
        recipe = load_recipe(args.recipe, overrides(args))
        result, backend = sweep(recipe, args.presets, args.scale_methods, args.kv_caches, promote=args.promote)
    from kiln.tasks.trials import trials_table

    if args.json:
        print(json.dumps(asdict(result), indent=2, default=str))
    else:
        print_table(trials_table(result.trials))
        print(f"\nThe winner: {result.winner.label}" if result.winner else "\nNo trial passed.")
        print(f"Speeds are from the {backend} backend. The sweep is the MLflow run {result.mlflow_run_id}.")
        if result.outcome:
            show_outcome(result.outcome, as_json=False)
    return exit_status(result.outcome.verdict if result.outcome else None) if result.winner else GATE_NOT_PASSED


def _compare(args: argparse.Namespace) -> int:
    from kiln.api.session import begin
    from kiln.cli.terminal import print_table
    from kiln.core.table import Table
    from kiln.tasks.registry.comparison import compare_runs
    from kiln.tasks.runtime.tracking import mlflow_client

    found = compare_runs(mlflow_client(begin()), *args.runs)
    if args.json:
        print(json.dumps(asdict(found), indent=2))
        return 0
    rows = [
        [subject, key, *map(_text, pair)] for subject, pairs in found.differences.items() for key, pair in pairs.items()
    ]
    print(f"A is {args.runs[0]}, and B is {args.runs[1]}.")
    print_table(Table("What differs", ["", "", "A", "B"], rows))
    if same := [subject for subject, pairs in found.differences.items() if not pairs]:
        print(f"The same: {', '.join(same)}")
    moved = {key: pair for key, pair in found.figures.items() if pair[0] != pair[1]}
    keys = [*(key for key in LEADING if key in found.figures), *(key for key in moved if key not in LEADING)]
    rows = [["verdict", *(verdict or "not judged" for verdict in found.verdicts), ""]]
    rows += [[key, *map(_text, found.figures[key]), _change(*found.figures[key])] for key in keys]
    print_table(Table("How the figures moved", ["", "A", "B", "Change"], rows))
    rows = [[name, f"{one.value:.3g} ({one.low:.3g} to {one.high:.3g})"] for name, one in found.slowdowns.items()]
    print_table(Table(f"B's time over A's, on the backend {found.backends[0]}", ["Workload", "Ratio"], rows))
    if found.speed_note:
        print(f"\nSpeed is not compared, since {found.speed_note}.")
    print(
        "\nScales: a run has none."
        if found.scales_compared is None
        else f"\nScales: {len(found.scales_moved)} of {found.scales_compared} moved."
    )
    print_table(Table("By layer (B over A)", ["Layer", "Moved"], _by_layer(found.scales_moved)))
    print(f"\nThe MLflow runs are {' and '.join(found.runs)}.")
    return 0


def _by_layer(moved: dict[str, tuple[Any, Any]]) -> list[list[str]]:
    layers: dict[str, list[str]] = {}
    for name, (before, after) in moved.items():
        change = f"x{after / before:.3g}" if before and after else "only in A" if before else "only in B"
        match = re.search(r"layers\.(\d+)\.(?:\w+\.)?(.*)", name)
        layers.setdefault(match[1] if match else "", []).append(f"{match[2] if match else name} {change}")
    return [
        [layer, ", ".join(some[:3]) + (f", and {len(some) - 3} more" if len(some) > 3 else "")]
        for layer, some in layers.items()
    ]


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else value[:12] if re.fullmatch(r"[0-9a-f]{40,}", value) else value


def _change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.1%}" if before and after is not None and after != before else ""
