"""`kiln serve`: run vLLM on a bundle, a plain checkpoint or a registered model, until interrupted."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from kiln.cli.arguments import Subparsers, add_command, positive
from kiln.core.choices import BackendChoice

if TYPE_CHECKING:
    from kiln.serving.server import Launch


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "serve", "serve a bundle, a plain checkpoint or models:/NAME@champion with vLLM")
    parser.epilog = "Arguments after -- go to vLLM."
    parser.add_argument("model", help="a bundle, a checkpoint folder, a hub id, or models:/NAME@champion")
    parser.add_argument("--backend", choices=get_args(BackendChoice), default="auto", help="where to serve")
    parser.add_argument("--port", type=positive, default=8000, metavar="N", help="on loopback (default: 8000)")
    parser.add_argument("--tp", type=positive, metavar="N", help="tensor parallel size (default: the bundle's)")
    parser.add_argument("--dry-run", action="store_true", help="print the command and environment, and stop")
    parser.set_defaults(handler=_serve)


def _serve(args: argparse.Namespace) -> int:
    from kiln.serving.backends import choose_backend, find_engine
    from kiln.serving.deployments import describe_model
    from kiln.serving.launch import build_launch
    from kiln.serving.server import Server, claim_port

    if not args.dry_run:
        claim_port(args.port)
    name, folder = _locate(args.model, download=not args.dry_run)
    deployment = describe_model(folder, name, args.tp, args.passed_on, check_files=not args.dry_run)
    backend = choose_backend(args.backend)
    launch = build_launch(deployment, backend, args.port)
    if args.dry_run:
        print(json.dumps({"command": launch.command, "env": launch.env}, indent=2) if args.json else _as_shell(launch))
        return 0

    find_engine(backend, deployment.target if deployment.prepared else None, deployment.tp * deployment.pp)
    with Server("vLLM", launch) as server:
        try:
            server.wait_until_ready(float("inf"))
            print(f"Serving {name} at {launch.url}/v1 on the {backend} backend. Ctrl-C stops it.", file=sys.stderr)
            if args.json:
                print(json.dumps({"url": f"{launch.url}/v1", "model": name, "backend": backend}), flush=True)
            while True:
                server.check_alive()
                time.sleep(0.5)
        except KeyboardInterrupt:
            return 0


def _locate(model: str, download: bool) -> tuple[str, Path]:
    """The name that clients will use, and the folder."""
    if model.startswith("models:"):
        from kiln.tasks.addresses import bypass_proxy_for_loopback
        from kiln.tasks.home import open_home
        from kiln.tasks.registry import fetch_bundle

        bypass_proxy_for_loopback()
        return fetch_bundle(open_home(), model)

    from kiln.core.checkpoint.manifest import MANIFEST, is_bundle, read_manifest
    from kiln.core.checkpoint.source import locate_model

    source = locate_model(model)
    folder = source.download(["config.json", MANIFEST])
    if not download:
        return model, folder
    return model, source.download(list(read_manifest(folder).files)) if is_bundle(folder) else source.fetch()


def _as_shell(launch: Launch) -> str:
    removed = [word for name, value in launch.env.items() if value is None for word in ("-u", name)]
    assigned = [f"{name}={value}" for name, value in launch.env.items() if value is not None]
    return shlex.join(["env", *removed, *assigned, *launch.command])
