"""`kiln up`: the Prefect and MLflow UIs, and the deployment that runs are started from."""

import argparse
import json
import os
import sys
from contextlib import ExitStack, suppress

from kiln.cli.arguments import Subparsers, add_command, positive


def add_parser(subparsers: Subparsers) -> None:
    parser = add_command(subparsers, "up", "start the Prefect and MLflow UIs, and take runs from Prefect")
    parser.add_argument("--prefect-port", type=positive, default=4200, metavar="N", help="default: 4200")
    parser.add_argument("--mlflow-port", type=positive, default=5000, metavar="N", help="default: 5000")
    parser.set_defaults(handler=_up)


def _up(args: argparse.Namespace) -> int:
    from kiln.core.errors import InputError
    from kiln.serving.server import claim_port
    from kiln.tasks import addresses
    from kiln.tasks.home import open_home
    from kiln.tasks.mlflow_server import start_mlflow
    from kiln.tasks.prefect_server import BOOT_TIMEOUT_S, migration_lock, start_prefect

    home = open_home()
    addresses.bypass_proxy_for_loopback()
    own_prefect, own_mlflow = (not os.environ.get(v) for v in (addresses.PREFECT_VARIABLE, addresses.MLFLOW_VARIABLE))
    if args.prefect_port == args.mlflow_port:
        raise InputError(f"Prefect and MLflow cannot share port {args.mlflow_port}. Give each its own.")
    with suppress(KeyboardInterrupt), addresses.sole_announcer(home), ExitStack() as servers:
        prefect = mlflow = None
        for is_own, port in ((own_prefect, args.prefect_port), (own_mlflow, args.mlflow_port)):
            if is_own:
                claim_port(port)
        print("Starting Prefect and MLflow.", file=sys.stderr)
        with migration_lock(home):
            if own_prefect:
                prefect = servers.enter_context(start_prefect(home, args.prefect_port, with_ui=True))
            else:
                addresses.check_reachable(os.environ[addresses.PREFECT_VARIABLE], addresses.PREFECT_VARIABLE)
            from kiln.flows.deployments import serve_deployments
            from kiln.tasks.tracking import mlflow_client

            mlflow_client(home)  # creates the tables, under the lock that runs respect
            if own_mlflow:
                mlflow = servers.enter_context(start_mlflow(home, args.mlflow_port))
            for server in filter(None, (prefect, mlflow)):
                server.wait_until_ready(BOOT_TIMEOUT_S)
        own = addresses.Addresses(
            f"{prefect.launch.url}/api" if prefect else None, mlflow.launch.url if mlflow else None
        )
        addresses.announce(home, own)
        found = addresses.find_addresses(home)
        pages = {"prefect": str(found.prefect_api).removesuffix("/api"), "mlflow": str(found.mlflow)}
        serve_deployments(lambda: _show({k: addresses.without_secrets(url) for k, url in pages.items()}, args.json))
    return 0


def _show(pages: dict[str, str], as_json: bool) -> None:
    text = f"Prefect  {pages['prefect']}\nMLflow   {pages['mlflow']}\nCtrl-C stops both."
    print(json.dumps(pages) if as_json else text, flush=True)
