"""`kiln run`: the flow `release`."""

import argparse

from kiln.cli.arguments import (
    Subparsers,
    add_command,
    add_override,
    add_reference_url,
    add_vllm_python,
    names,
    overrides,
    path,
)
from kiln.core import choices
from kiln.core.short_names import SETTINGS

GATE_NOT_PASSED = 3


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "run", "take a checkpoint to a benchmarked, registered release")
    parser.epilog = (
        "With no model, recipe, name or data, the demo runs: SmolLM2-135M-Instruct. `kiln recipe` prints every setting."
    )
    add_recipe_arguments(parser)
    add_vllm_python(parser)
    parser.set_defaults(handler=_run)


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", nargs="?", type=path, help="a YAML recipe, or a QUANT_CONFIG; flags override it")
    for name, setting in SETTINGS.items():
        add_override(parser, f"--{name.replace('_', '-')}", *setting)
    add_benchmark_arguments(parser)
    add_lineage_arguments(parser)


def add_lineage_arguments(parser: argparse.ArgumentParser) -> None:
    add_override(
        parser, "--tag", "tags", "KEY=VALUE", "for the run and its version; repeat it for more", action="append"
    )
    add_override(parser, "--parent-run", "parent_run", "ID", "the MLflow run that this one follows, such as training")


def add_benchmark_arguments(parser: argparse.ArgumentParser) -> None:
    add_override(parser, "--eval-data", "benchmark.source", "DATA", "held-out text; default: a part of --data")
    add_override(parser, "--max-eval-samples", "benchmark.max_samples", "N", "the most held-out rows to judge")
    add_override(parser, "--cases", "benchmark.cases", "FILE", "your own tests: chats, and what each reply must do")
    add_override(
        parser, "--profile", "benchmark.profile", choices.Profile, "how speed is timed; off a card, auto only checks"
    )
    add_override(
        parser, "--tasks", "benchmark.tasks", names, "lm-eval tasks; default: gsm8k", nargs="?", const=["gsm8k"]
    )
    add_override(parser, "--task-data", "benchmark.task_data", "FILE", "the task's problems, in place of the hub's")
    add_override(parser, "--task-examples", "benchmark.task_examples", "FILE", "its few-shot examples")
    add_override(parser, "--task-limit", "benchmark.task_limit", "N", "the most problems of each task")
    add_reference_url(parser)


def exit_status(verdict: str | None) -> int:
    return 0 if verdict in (None, "pass") else GATE_NOT_PASSED


def _run(args: argparse.Namespace) -> int:
    from kiln.api import release
    from kiln.cli.summary import show_outcome
    from kiln.cli.terminal import Terminal

    with Terminal():
        outcome = release(args.recipe, **overrides(args))
    show_outcome(outcome, as_json=args.json)
    return exit_status(outcome.verdict)
