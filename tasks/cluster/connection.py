"""Join the operator's Ray cluster, or start one on loopback that ends with the run."""

import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from prefect.settings import get_current_settings

from kiln.core.errors import InputError, KilnError
from kiln.core.host.environment import temporary_environment
from kiln.kernels.cores import thread_budget
from kiln.serving.process.ports import LOOPBACK
from kiln.tasks.cluster.address import RAY_VARIABLE, cluster_address
from kiln.tasks.servers.addresses import PREFECT_VARIABLE

OBJECT_STORE_BYTES = 1 << 30  # Ray would set a third of the memory aside; what does not fit goes to disk
_LOCAL_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: otherwise Ray listens on every interface
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # otherwise any user of this host can run code through it
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",  # otherwise the run's own work gives way to everything else on the host
}


@contextmanager
def ray_runner() -> Iterator[Any]:
    """A started `RayTaskRunner`."""
    address = cluster_address()
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as held:
        with ExitStack() as starting:
            if not address:
                parent = os.environ.get("RAY_TMPDIR") or "/tmp"  # not TMPDIR: a socket's path must be short
                folder = held.enter_context(
                    tempfile.TemporaryDirectory(prefix="kiln-ray-", dir=parent, ignore_cleanup_errors=True)
                )
                held.enter_context(loopback_only())
                options |= {"num_cpus": thread_budget(), "object_store_memory": OBJECT_STORE_BYTES}
                options |= {"include_dashboard": False, "_temp_dir": folder}
            if threading.current_thread() is threading.main_thread():
                # Ray puts in a handler of its own, which would turn a cancellation into a crash.
                starting.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            from prefect_ray import RayTaskRunner

            try:
                runner = held.enter_context(RayTaskRunner(address or "local", options))
            except (ConnectionError, RuntimeError, ValueError) as error:
                raise _not_joined(address, error) from None
        _check_prefect_is_reachable()
        yield runner


@contextmanager
def loopback_only() -> Iterator[None]:
    """Bind to loopback the nodes that are started meanwhile, and this process as their driver."""
    with temporary_environment(_LOCAL_SETTINGS):
        from ray._private import node, ray_constants
        from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

        # Ray reads these on import, which another library may have done already.
        ray_constants.ENABLE_RAY_CLUSTER = False
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
        # Even with the dashboard and usage reports off, this process queries the clouds' metadata services, and
        # may tell Ray's makers that reports are off. Nothing here needs it, and Ray has no switch for it.
        with mock.patch.object(node.Node, "start_api_server"):
            yield


def live_nodes() -> list[dict[str, Any]]:
    import ray

    return [node for node in ray.nodes() if node["Alive"]]


def _not_joined(address: str | None, error: Exception) -> KilnError:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    if not address:
        return KilnError(f"Ray did not start: {cause}. Set workers to 1 to do without it.")
    return InputError(
        f"Cannot join the Ray cluster at {RAY_VARIABLE}={address}: {cause}. This host must be one of its nodes "
        "(`ray start --address ...`), with the same Python, Ray and token."
    )


def _check_prefect_is_reachable() -> None:
    """Refuse a Prefect that workers cannot reach. Each part is a task run, which its worker reports to Prefect."""
    host = urlsplit(get_current_settings().api.url or "").hostname
    if host in (None, LOOPBACK, "localhost", "::1") and len({node["NodeManagerAddress"] for node in live_nodes()}) > 1:
        raise InputError(
            "The Ray cluster has several hosts, which cannot reach a Prefect server on this one's loopback. "
            f"Set {PREFECT_VARIABLE} to an address that all of them can reach."
        )
