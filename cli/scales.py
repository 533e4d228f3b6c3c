"""`kiln scales`: steps 3, 5 and 6 of vllm-gaudi's calibration, with the flags of its scripts."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.core.errors import KilnError

if TYPE_CHECKING:
    from kiln.core.inc.folder_steps import StepReport


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "postprocess, unify or expand INC's measurement files"
    parser = subparsers.add_parser("scales", help=summary, description=summary)
    steps = parser.add_subparsers(dest="step", required=True)

    postprocess = _add_step(steps, "postprocess", "give the attention products the range of the KV cache")
    postprocess.add_argument(
        "-d", "--deepseek", action="store_true", help="not needed: latent attention is recognised by its nodes"
    )
    postprocess.set_defaults(handler=_postprocess)

    unify = _add_step(steps, "unify", "merge ranks, to serve on fewer cards than were measured")
    unify.add_argument("-r", "--rank", type=_cards, required=True, metavar="N", help="how many cards will serve")
    layout = unify.add_mutually_exclusive_group()
    layout.add_argument(
        "-u",
        "--expert-parallel",
        "--use_expert_paral",
        action="store_const",
        const=True,
        help="the files were measured with expert parallelism",
    )
    layout.add_argument(
        "--same-experts",
        dest="expert_parallel",
        action="store_const",
        const=False,
        help="they were not: every rank holds a slice of every expert",
    )
    unify.add_argument("-s", "--skip-scales", "--skip_unify_scales", action="store_true", help="leave out scale files")
    unify.set_defaults(handler=_unify)

    expand = _add_step(steps, "expand", "spread one rank's measurements, to serve on several cards")
    expand.add_argument(
        "-w",
        "--world-size",
        "--target_world_size",
        type=_cards,
        required=True,
        metavar="N",
        help="how many cards will serve",
    )
    expand.set_defaults(handler=_expand)


def _add_step(
    steps: argparse._SubParsersAction[argparse.ArgumentParser], name: str, summary: str
) -> argparse.ArgumentParser:
    parser = steps.add_parser(name, help=summary, description=summary)
    parser.add_argument(
        "-m", "--measurements", type=_folder, required=True, metavar="DIR", help="the folder with the measurement files"
    )
    parser.add_argument(
        "-o",
        "--out",
        "--output",
        type=_folder,
        default=Path(),
        metavar="DIR",
        help="where to write; may be the same folder (default: the current one)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    return parser


def _folder(text: str) -> Path:
    if not text:  # an unset shell variable, which Path would take for the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _cards(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of cards; give a whole number from 1")
    return int(text)


def _postprocess(args: argparse.Namespace) -> int:
    from kiln.core.inc.folder_steps import postprocess_folder

    return _show(postprocess_folder(args.measurements, args.out, expect_latent_cache=args.deepseek), args)


def _unify(args: argparse.Namespace) -> int:
    from kiln.core.inc.folder_steps import unify_folder

    report = unify_folder(
        args.measurements, args.out, args.rank, expert_parallel=args.expert_parallel, with_scales=not args.skip_scales
    )
    return _show(report, args)


def _expand(args: argparse.Namespace) -> int:
    from kiln.core.inc.folder_steps import expand_folder

    return _show(expand_folder(args.measurements, args.out, args.world_size), args)


def _show(report: StepReport, args: argparse.Namespace) -> int:
    for warning in report.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    if args.json:
        print(json.dumps({"step": args.step, **vars(report), "output": str(report.output.resolve())}, indent=2))
    else:
        print(f"{report.summary}. Wrote {len(report.files)} files to {report.output.resolve()}.")
    # A script must not go on to serve a world that lacks ranks.
    return KilnError.exit_status if report.missing_ranks else 0
