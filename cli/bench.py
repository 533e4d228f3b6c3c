"""`kiln bench`: the benchmarks of a release, against any running OpenAI-compatible server."""

from __future__ import annotations

import argparse
import json
import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.cli.arguments import Subparsers, add_command, add_override, overrides, path
from kiln.cli.run import GATE_NOT_PASSED, add_benchmark_arguments

if TYPE_CHECKING:
    from kiln.core.evaluation.endpoints import Results
    from kiln.core.evaluation.report import Report
    from kiln.core.recipe import Gate


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "bench", "measure quality and speed of a running server")
    parser.epilog = "With --original or --champion, the gate judges. A key for the servers goes in VLLM_API_KEY."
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
    from kiln.cli.terminal import Terminal
    from kiln.core.data.sources import resolve_source
    from kiln.core.disk.files import check_file_writable
    from kiln.core.disk.stored import load_results, save_results
    from kiln.core.evaluation import endpoints
    from kiln.core.evaluation.task_scores import plan_tasks
    from kiln.core.planning.recipe_file import load_recipe
    from kiln.core.privacy import operator_allows_text
    from kiln.core.recipe import DEMO, PACKAGED_HELD_OUT, Gate, is_packaged

    quick = DEMO.model_copy(update={"gate": Gate()})  # the demo's limits suit no other model
    recipe = load_recipe(args.recipe, overrides(args), quick)
    # Never the recipe's data.source: nothing here knows which of its rows were calibrated on.
    limits, wish, held_out = recipe.gate, recipe.benchmark, recipe.benchmark.source or PACKAGED_HELD_OUT
    if recipe.serving.max_model_len and "benchmark.long_tokens" not in overrides(args):
        wish = wish.model_copy(update={"long_tokens": recipe.serving.max_model_len})
    source, tasks = resolve_source(held_out), plan_tasks(recipe.benchmark)
    for output in filter(None, (args.save, args.report)):
        check_file_writable(output)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    key = os.environ.get("VLLM_API_KEY")
    sides: dict[str, endpoints.Endpoint | Results] = {}
    with Terminal() as terminal:
        for role in ("original", "champion"):
            if (given := getattr(args, role)) and "://" in given:
                sides[role] = endpoints.connect(given, None, args.tokenizer, key)
            elif given:
                sides[role] = load_results(Path(given).expanduser(), endpoints.Results)
        sides = {"candidate": endpoints.connect(args.url, args.model, args.tokenizer, key), **sides}
        results = endpoints.measure_endpoints(sides, wish, source, tasks, terminal.progress)
    if args.save:
        save_results(args.save, endpoints.Results, results["candidate"])
    # Saved results bring questions of their own, whose source is not known.
    is_live = all(isinstance(side, endpoints.Endpoint) for side in sides.values())
    shows_text = operator_allows_text() or (is_live and is_packaged(held_out))
    report = _report(results, isinstance(sides.get("champion"), endpoints.Endpoint), limits, shows_text)
    if args.report:
        report.write_html(args.report)
    _show(report, results["candidate"], args.json)
    return GATE_NOT_PASSED if report.decision and report.decision.verdict != "pass" else 0


def _report(results: dict[str, Results], side_by_side: bool, limits: Gate, shows_text: bool) -> Report:
    from dataclasses import replace

    from kiln.core.evaluation.diagnosis import read_symptoms
    from kiln.core.evaluation.endpoints import compare_results
    from kiln.core.evaluation.gate import judge
    from kiln.core.evaluation.report import Report, pick_examples

    findings, decision = compare_results(results, side_by_side=side_by_side), None
    if len(results) > 1:
        decision = judge(findings, limits)
        decision = replace(decision, causes=tuple(read_symptoms(findings, decision, limits)))
    ours, theirs = results["candidate"].answers, results["original"].answers if "original" in results else None
    facts = {role.capitalize(): found.model for role, found in results.items()}
    examples = pick_examples(theirs, ours) if ours and theirs and shows_text else []
    return Report(results["candidate"].model, facts, findings, decision, limits, examples)


def _show(report: Report, own: Results, as_json: bool) -> None:
    from kiln.cli.terminal import print_table
    from kiln.core.evaluation.tables import checks_table, detail_tables

    decision, scores = report.decision, own.answers.scores if own.answers else None
    perplexity = math.exp(min(-math.fsum(scores.logprobs) / len(scores.logprobs), 700)) if scores else None
    tasks = {name: sum(values) / len(values) for name, values in own.tasks.items()}
    if as_json:
        judged = {key: getattr(decision, key, None) for key in ("verdict", "reasons", "causes")}
        figures = {"perplexity": perplexity, "task_scores": tasks, **asdict(report.findings)}
        print(json.dumps({"model": own.model, **judged, **figures}, indent=2))
        return
    print(f"{decision.verdict.upper()}: {own.model}" if decision else own.model)
    lines = [f"Perplexity: {perplexity:.4g}"] if perplexity else []
    lines += [f"{name}: {score:.3f}" for name, score in tasks.items()]
    for line in (*(decision.remarks if decision else ()), *lines, *report.findings.notes):
        print(f"  {line}")
    for table in [*([checks_table(decision)] if decision else []), *detail_tables(report.findings)]:
        print_table(table)
