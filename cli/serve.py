"""`kiln serve`: run vLLM on a bundle, a plain checkpoint or a registered model, until interrupted."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, get_args

from kiln.cli.arguments import Subparsers, add_command, add_vllm_python, path, positive
from kiln.core.choices import KvCache, Route, ServingChoice
from kiln.core.errors import for_terminal

if TYPE_CHECKING:
    from kiln.serving.process.server import Launch


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "serve", "serve a bundle, a plain checkpoint or models:/NAME@champion with vLLM")
    parser.epilog = "Arguments after -- go to vLLM."
    parser.add_argument("model", help="a bundle, a checkpoint folder, a hub id, or models:/NAME@champion")
    parser.add_argument("--backend", choices=get_args(ServingChoice), default="auto", help="where to serve")
    parser.add_argument("--port", type=positive, default=8000, metavar="N", help="on loopback (default: 8000)")
    parser.add_argument("--tp", type=positive, metavar="N", help="tensor parallel size (default: the bundle's)")
    parser.add_argument("--pp", type=positive, metavar="N", help="pipeline parallel size (default: the bundle's)")
    parser.add_argument("--dp", type=positive, metavar="N", help="data parallel size (default: the bundle's)")
    parser.add_argument("--expert-parallel", action=argparse.BooleanOptionalAction, help="default: as in the bundle")
    parser.add_argument("--max-model-len", type=positive, metavar="N", help="default: as far as a bundle was judged")
    parser.add_argument("--allow-failed", action="store_true", help="serve a bundle although it failed the gate")
    parser.add_argument(
        "--kv-cache", choices=get_args(KvCache), help="default: the model's own, but BF16 where FP8 corrupts batches"
    )
    parser.add_argument(
        "--route", choices=get_args(Route), default="prepared", help="inc serves a bundle's original with QUANT_CONFIG"
    )
    parser.add_argument("--allow-untuned", action="store_true", help="take the route inc although it drops tuning")
    parser.add_argument("--original", metavar="MODEL", help="a bundle's original, if this host does not know it")
    parser.add_argument("--quant-config", type=path, metavar="FILE", help="serve a plain checkpoint through INC")
    parser.add_argument("--buckets", type=path, metavar="FILE", help="on Gaudi, a file from `kiln buckets`")
    parser.add_argument(
        "--boot-timeout", type=positive, default=900, metavar="S", help="seconds without progress (default: 900)"
    )
    add_vllm_python(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the command and environment, and stop")
    parser.set_defaults(handler=_serve)


def _serve(args: argparse.Namespace) -> int:
    from kiln.api.serving import plan_server
    from kiln.cli.terminal import plain_log
    from kiln.serving.options import parse_options

    plain_log()
    with plan_server(parse_options(vars(args) | {"extra_flags": args.passed_on}), dry_run=args.dry_run) as planned:
        standing = asdict(planned.standing)
        for note in planned.standing.notes:
            print(for_terminal(f"Note: {note}", None), file=sys.stderr)
        if args.dry_run:
            launch = planned.launch_on_this_host()
            described = {"command": launch.command, "env": launch.env} | standing
            print(json.dumps(described, indent=2) if args.json else _as_shell(launch))
            return 0
        for warning in planned.check_host():
            print(f"Warning: {warning}", file=sys.stderr)
        name, backend, url = planned.name, planned.backend, f"{planned.launch.url}/v1"
        with planned.boot(None) as server, suppress(KeyboardInterrupt):
            server.wait_until_ready(stall_s=planned.boot_timeout)
            print(f"Serving {name} at {url} on the {backend} backend. Ctrl-C stops it.", file=sys.stderr)
            if args.json:
                print(json.dumps({"url": url, "model": name, "backend": backend} | standing), flush=True)
            while True:
                server.check_alive()
                time.sleep(0.5)
    return 0


def _as_shell(launch: Launch) -> str:
    removed = [word for name, value in launch.env.items() if value is None for word in ("-u", name)]
    assigned = [f"{name}={value}" for name, value in launch.env.items() if value is not None]
    return shlex.join(["env", *removed, *assigned, *launch.command])
