"""`kiln serve`: run vLLM on a bundle, a plain checkpoint or a registered model, until interrupted."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from kiln.cli.arguments import Subparsers, add_command, add_vllm_python, path, positive
from kiln.core.choices import Backend, BackendChoice, KvCache, Route, Target
from kiln.core.errors import InputError

if TYPE_CHECKING:
    from kiln.core.checkpoint.manifest import Verification
    from kiln.serving.launch import Deployment
    from kiln.serving.server import Launch


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "serve", "serve a bundle, a plain checkpoint or models:/NAME@champion with vLLM")
    parser.epilog = "Arguments after -- go to vLLM."
    parser.add_argument("model", help="a bundle, a checkpoint folder, a hub id, or models:/NAME@champion")
    parser.add_argument("--backend", choices=get_args(BackendChoice), default="auto", help="where to serve")
    parser.add_argument("--port", type=positive, default=8000, metavar="N", help="on loopback (default: 8000)")
    parser.add_argument("--tp", type=positive, metavar="N", help="tensor parallel size (default: the bundle's)")
    parser.add_argument("--pp", type=positive, metavar="N", help="pipeline parallel size (default: the bundle's)")
    parser.add_argument("--dp", type=positive, metavar="N", help="data parallel size (default: the bundle's)")
    parser.add_argument("--expert-parallel", action=argparse.BooleanOptionalAction, help="default: as in the bundle")
    parser.add_argument(
        "--kv-cache", choices=get_args(KvCache), help="default: the model's own, but BF16 where FP8 corrupts batches"
    )
    parser.add_argument(
        "--route", choices=get_args(Route), default="prepared", help="inc serves a bundle's original with QUANT_CONFIG"
    )
    parser.add_argument("--original", metavar="MODEL", help="where a bundle's original is, if it has moved")
    parser.add_argument("--quant-config", type=path, metavar="FILE", help="serve a plain checkpoint through INC")
    parser.add_argument("--buckets", type=path, metavar="FILE", help="on Gaudi, a file from `kiln buckets`")
    parser.add_argument(
        "--boot-timeout", type=positive, default=900, metavar="S", help="seconds without progress (default: 900)"
    )
    add_vllm_python(parser)
    parser.add_argument("--dry-run", action="store_true", help="print the command and environment, and stop")
    parser.set_defaults(handler=_serve)


def _serve(args: argparse.Namespace) -> int:
    from kiln.cli.terminal import plain_log
    from kiln.serving.backends import choose_backend, engine_warnings, find_engine
    from kiln.serving.boot import boot_vllm, settle_launch
    from kiln.serving.deployments import weights_identity
    from kiln.serving.flags import count_cards
    from kiln.serving.launch import build_launch
    from kiln.serving.server import claim_port
    from kiln.tasks.home import open_home

    plain_log()
    if not args.dry_run:
        claim_port(args.port)
    backend, cache = choose_backend(args.backend), open_home().cache
    deployment, target = _describe(args, backend, cache)
    name, launch, weights = deployment.name, build_launch(deployment, backend, args.port), weights_identity(deployment)
    if args.dry_run:
        launch = settle_launch(launch, backend, cache, weights)
        print(json.dumps({"command": launch.command, "env": launch.env}, indent=2) if args.json else _as_shell(launch))
        return 0

    find_engine(backend, target, count_cards(launch.command))
    for warning in engine_warnings(backend):
        print(f"Warning: {warning}", file=sys.stderr)
    with boot_vllm("vLLM", launch, backend, cache, weights, None, lasting=True) as server:
        try:
            server.wait_until_ready(stall_s=args.boot_timeout)
            print(f"Serving {name} at {launch.url}/v1 on the {backend} backend. Ctrl-C stops it.", file=sys.stderr)
            if args.json:
                print(json.dumps({"url": f"{launch.url}/v1", "model": name, "backend": backend}), flush=True)
            while True:
                server.check_alive()
                time.sleep(0.5)
        except KeyboardInterrupt:
            return 0


def _describe(args: argparse.Namespace, backend: Backend, cache: Path) -> tuple[Deployment, Target | None]:
    """With the generation that the cards must have, if it matters."""
    from kiln.core.checkpoint.manifest import is_bundle, read_manifest
    from kiln.core.checkpoint.opening import model_type_in
    from kiln.core.quantization.deepseek.relocation import as_if_written_here
    from kiln.serving import fork
    from kiln.serving.buckets.bucket_file import clean_copy
    from kiln.serving.deployments import describe_model, resized, with_sound_cache

    uses_inc = args.route == "inc" or args.quant_config
    if backend == "cpu" and (uses_inc or args.buckets):
        raise InputError("INC and buckets need the backend hpu. Leave them out, or add --backend hpu --dry-run.")
    name, folder = _locate(args.model, download=not args.dry_run)
    family, tp = model_type_in(folder), args.tp
    if is_bundle(folder) and (judged := read_manifest(folder).verification):
        _note_differences(judged, args, backend)
    if uses_fork := backend == "hpu" and family in fork.LAYOUTS:
        print(f"Note: {fork.NOTES[family]}", file=sys.stderr)
        if family == "deepseek_v4":
            folder, tp = (
                _original(args, folder, cache) if is_bundle(folder) else folder,
                tp or fork.LAYOUTS[family][0][0],
            )
    deployment = describe_model(folder, name, None, args.passed_on, check_files=not (args.dry_run or uses_inc))
    deployment = resized(deployment, tp, args.pp, args.dp, args.expert_parallel)
    target = "gaudi2" if uses_fork else deployment.target if deployment.prepared else None
    if uses_fork and deployment.prepared:
        deployment = replace(deployment, folder=as_if_written_here(folder, cache / "moved"))
    if uses_inc:
        from kiln.serving.inc_route import bundle_quant_config, through_inc

        config = args.quant_config
        if deployment.prepared:
            if not (config or (folder / "inc").is_dir()):
                raise InputError(f"{args.model} was made without calibration, so it has no route inc. Leave that out.")
            config = config or bundle_quant_config(folder, read_manifest(folder), cache)
            folder = _original(args, folder, cache)
        elif not config:
            raise InputError(f"{args.model} is not a bundle, so the route inc needs --quant-config FILE.")
        deployment = through_inc(deployment, folder, config)
    if args.buckets:
        buckets, limits = clean_copy(args.buckets, cache)
        deployment = replace(deployment, buckets=buckets, bucket_limits=limits)
        if limits:  # they override the manifest's
            deployment = replace(deployment, max_model_len=None, max_num_seqs=None)
    if args.kv_cache == "fp8" and deployment.kv_cache != "fp8":
        raise InputError(f"{args.model} has no scales for an FP8 KV cache. Leave out --kv-cache.")
    deployment = replace(deployment, kv_cache=args.kv_cache or deployment.kv_cache)
    return with_sound_cache(deployment, backend, insists=bool(args.kv_cache)), target


def _note_differences(judged: Verification, args: argparse.Namespace, backend: Backend) -> None:
    """They are never applied unasked: a bundle may come from anywhere, and vLLM's flags can run code."""
    if judged.extra_flags and not args.passed_on:
        print(f"Note: the gate served it with -- {shlex.join(judged.extra_flags)}", file=sys.stderr)
    if judged.buckets and backend == "hpu" and not args.buckets:
        print(f"Note: the gate served it with the buckets {judged.buckets!r}. See --buckets.", file=sys.stderr)


def _original(args: argparse.Namespace, bundle: Path, cache: Path) -> Path:
    from kiln.core.checkpoint.digests import hash_files
    from kiln.core.checkpoint.manifest import read_manifest
    from kiln.core.checkpoint.source import locate_model

    recorded = read_manifest(bundle).source
    source = locate_model(args.original) if args.original else locate_model(str(recorded.model), recorded.revision)
    if args.dry_run:
        return source.config_path().parent
    folder = source.fetch()
    found = hash_files(folder, [name for name in recorded.loaded if (folder / name).is_file()], cache / "digests")[0]
    if other := recorded.first_difference(found):
        raise InputError(f"{bundle} was not made from {folder}: {other} differs. Name its original with --original.")
    return folder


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
