"""`kiln status` and `kiln history`: what has been released."""

from __future__ import annotations

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from kiln.cli.arguments import Subparsers, add_command
from kiln.core.errors import for_terminal

if TYPE_CHECKING:
    from kiln.tasks.registry.overview import ModelStatus, VersionSummary

LABELS = {"kl": "KL", "perplexity_ratio": "perplexity ratio", "top1_agreement": "top-1 agreement"}


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "status", "list each model with its champion, what waits, and its recalibrations")
    parser.set_defaults(handler=_status)
    parser = add_command(subparsers, "history", "list a model's versions, refusals and rollbacks, with reasons")
    parser.add_argument("name", help="the name in the model registry")
    parser.set_defaults(handler=_history)


def _status(args: argparse.Namespace) -> int:
    from kiln.api.seeing import status

    models = status()
    if args.json:
        print(json.dumps({"models": [*map(asdict, models)]}, indent=2))
    elif not models:
        print("Nothing has been released. A `kiln run` that passes the gate adds a model.")
    for model in () if args.json else models:
        _show(model.name, _model_lines(model))
    return 0


def _model_lines(model: ModelStatus) -> list[tuple[str, str]]:
    lines = [("Champion", "none")] if not model.champion else []
    for label, version in (
        ("Champion", model.champion),
        ("Challenger", model.challenger),
        ("Candidate", model.candidate),
    ):
        lines += _version_lines(label, version) if version else []
    last = model.last_recalibration
    done = f"{_minute(last.at)}, {last.action or 'no result'}: {last.reasons}" if last else "never"
    due = ", ".join(filter(None, (_minute(model.next_recalibration), model.schedule_note)))
    return [*lines, ("Recalibrated", done), ("Next", due)]


def _history(args: argparse.Namespace) -> int:
    from kiln.api.seeing import history

    found = history(args.name)
    if args.json:
        print(json.dumps(asdict(found), indent=2))
        return 0
    versions = (_version_lines("Champion" * (one.version == found.champion), one) for one in found.versions)
    _show(f"The versions of {found.name}", [line for lines in versions for line in lines] or [("", "none")])
    lines = []
    for one in found.events:
        subject = f"version {one.version}" if one.version else f"run {one.mlflow_run_id}"
        lines.append(
            (f"{_minute(one.at)}  {one.event}", f"{subject}{f', by {one.by}' if one.by else ''}: {one.reasons}")
        )
    _show("What happened", lines)
    return 0


def _version_lines(label: str, version: VersionSummary) -> list[tuple[str, str]]:
    where = f"judged on {version.backend} ({version.hardware})" if version.backend else "waits to be judged"
    details = [
        ", ".join(f"{LABELS[key]} {value:.4g}" for key, value in version.figures.items()),
        ", ".join(filter(None, (version.model, *(f"{key}={value}" for key, value in version.tags.items())))),
        version.parent_run and f"from the run {version.parent_run}",
        *version.remarks,
    ]
    return [
        (label, f"version {version.version}, {_minute(version.at)}, {where}"),
        *(("", one) for one in details if one),
    ]


def _show(title: str, lines: list[tuple[str, str]]) -> None:
    width = max(len(label) for label, _ in lines)
    print(
        title,
        *(for_terminal(f"  {label:<{width}}  {' '.join(text.split())}", None) for label, text in lines),
        "",
        sep="\n",
    )


def _minute(time: str | None) -> str:
    return f"{time[:16].replace('T', ' ')} UTC" if time else ""
