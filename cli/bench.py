"""`kiln bench`: the benchmarks of a release, against any running OpenAI-compatible server."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, get_args

from kiln.cli.arguments import Subparsers, add_command, add_override, overrides, path
from kiln.cli.run import add_benchmark_arguments, exit_status
from kiln.core.choices import LogprobsChoice

if TYPE_CHECKING:
    from kiln.api.benchmarking import BenchResult


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "bench", "measure quality and speed of a running server")
    parser.epilog = (
        "With --original, --champion or --reference-url, the gate judges. A key for the servers goes in VLLM_API_KEY."
    )
    parser.add_argument("recipe", nargs="?", type=path, help="its benchmark and gate apply; default: the quick ones")
    parser.add_argument("--url", required=True, help="the server, as in http://127.0.0.1:8000")
    parser.add_argument("--model", metavar="NAME", help="as the server calls it; default: the first that it lists")
    parser.add_argument(
        "--tokenizer", metavar="MODEL", help="a folder or hub id; default: the one that the server names"
    )
    parser.add_argument("--original", metavar="URL|FILE", help="what quality is set beside: a server, or saved results")
    parser.add_argument("--champion", metavar="URL|FILE", help="what quality and speed must keep up with")
    parser.add_argument("--save", type=path, metavar="FILE", help="keep this server's results, to compare with later")
    parser.add_argument("--report", type=path, metavar="FILE", help="write an HTML report")
    parser.add_argument(
        "--logprobs",
        choices=get_args(LogprobsChoice),
        default="auto",
        help="auto spares a server that prompt logprobs might kill; safe: none is such; none: ask for no logprobs",
    )
    add_benchmark_arguments(parser)
    for key, summary in (
        ("samples", "how many held-out samples"),
        ("long_tokens", "the longest context to judge; default: the recipe's served limit, or else 1024"),
        ("prompt_tokens", "speed: tokens in each mixed prompt"),
        ("output_tokens", "speed: tokens generated for each"),
        ("requests", "speed: prompts in one repeat"),
        ("concurrency", "speed: the most requests at once"),
        ("repeats", "speed: how often each load is timed"),
    ):
        add_override(parser, f"--{key.replace('_', '-')}", f"benchmark.{key}", "N", summary)
    parser.set_defaults(handler=_bench)


def _bench(args: argparse.Namespace) -> int:
    from kiln.api.benchmarking import bench
    from kiln.cli.terminal import Terminal

    names = ("recipe", "model", "tokenizer", "original", "champion", "reference_url", "logprobs", "save", "report")
    options = {name: getattr(args, name) for name in names}
    options |= {key.removeprefix("benchmark."): value for key, value in overrides(args).items()}
    with Terminal() as terminal:
        result = bench(args.url, progress=terminal.progress, **options)
    if args.json:
        judged = {key: getattr(result.decision, key, None) for key in ("verdict", "reasons", "causes")}
        judged["checks"] = [asdict(check) for check in result.checks]
        figures = {"perplexity": result.perplexity, "task_scores": result.task_scores, **asdict(result.findings)}
        print(json.dumps({"model": result.model, **judged, **figures}, indent=2))
    else:
        _show(result)
    return exit_status(result.verdict)


def _show(result: BenchResult) -> None:
    from kiln.cli.terminal import print_table
    from kiln.core.evaluation.tables import checks_table, detail_tables

    decision = result.decision
    print(f"{decision.verdict.upper()}: {result.model}" if decision else result.model)
    lines = [f"Perplexity: {result.perplexity:.4g}"] if result.perplexity else []
    lines += [f"{name}: {score:.3f}" for name, score in result.task_scores.items()]
    for line in (*(decision.remarks if decision else ()), *lines, *result.findings.notes):
        print(f"  {line}")
    for table in [*([checks_table(decision)] if decision else []), *detail_tables(result.findings)]:
        print_table(table)
