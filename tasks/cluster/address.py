"""Which Ray a recipe with several workers uses. Imports neither Ray nor Prefect, so that a refusal is quick."""

import os
import socket
from importlib.util import find_spec
from urllib.parse import urlsplit

from kiln.core.errors import InputError

RAY_VARIABLE = "RAY_ADDRESS"
CONNECT_TIMEOUT_S = 5


def cluster_address() -> str | None:
    """The operator's cluster. No recipe can name one: it gets the data, and can run code here."""
    address = os.environ.get(RAY_VARIABLE, "").strip()
    return None if address in ("", "local") else address


def check_ray(workers: int) -> None:
    if workers == 1:
        return
    if not (find_spec("prefect_ray") and find_spec("ray")):
        raise InputError(
            f'{workers} workers need Ray, which is not installed. Run `pip install ".[ray]"` in Kiln\'s folder, '
            "or set workers to 1."
        )
    if (address := cluster_address()) and address != "auto":
        _check_answers(address)


def _check_answers(address: str) -> None:
    """Refuse a dead address, which Ray would try for many minutes."""
    advice = f"or unset {RAY_VARIABLE} to start Ray on this host."
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or "@" in address:
        raise InputError(f"{RAY_VARIABLE} must be the head node's HOST:PORT, or auto. Correct it, {advice}")
    try:
        socket.create_connection((host, port), CONNECT_TIMEOUT_S).close()
    except OSError:
        raise InputError(f"{RAY_VARIABLE} is {address}, where nothing answers. Start the cluster, {advice}") from None
