"""On PYTHONPATH, for the many processes that tests start: Prefect's runs and workers, MLflow, Ray."""

import os
import sys
from contextlib import suppress


def loopback_only(event, arguments):
    """As on a host without a network. Each host that Python asks for is noted first."""
    address = arguments[1] if event in ("socket.connect", "socket.sendto") else None
    host = arguments[0] if event == "socket.getaddrinfo" else address[0] if isinstance(address, tuple) else None
    if host:
        host = os.fsdecode(host)
        with open(asked_hosts, "a") as notes:  # noqa: PTH123
            print(host, file=notes)
        if host not in ("127.0.0.1", "::1", "localhost"):
            raise OSError(f"{host} is unreachable")


if asked_hosts := os.environ.get("KILN_TEST_ASKED_HOSTS"):
    sys.addaudithook(loopback_only)

with suppress(ImportError):
    from kiln.core.host.startup import spare_full_collections

    spare_full_collections()
