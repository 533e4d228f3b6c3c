"""The backend `simulated` as the table of backends sees it. It computes in Kiln's own process, and serves nothing."""

from typing import NoReturn

from kiln.core.choices import Target
from kiln.core.errors import InputError
from kiln.serving.deployment import Deployment
from kiln.serving.engine_python import installed_version


def describe(target: Target | None, workers: int) -> tuple[str, str]:
    kiln, transformers, torch = map(installed_version, ("gaudi-kiln", "transformers", "torch"))
    return f"simulation by kiln {kiln}, transformers {transformers}, torch {torch}", "no server, one layer at a time"


def refuse_to_serve(deployment: Deployment) -> NoReturn:
    raise InputError("The backend simulated only judges, and starts no server. Serve on hpu, emulated or cpu.")
