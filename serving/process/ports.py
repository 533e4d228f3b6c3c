"""Keep a port for one server, and tell whether it alone listens there."""

import socket
from contextlib import suppress

import psutil

from kiln.core.errors import InputError

LOOPBACK = "127.0.0.1"
_ANY_ADDRESS = ("0.0.0.0", "::")
_claims: dict[int, socket.socket] = {}  # of this process, until a server takes them over


def claim_port(wanted: int | None = None, host: str = LOOPBACK) -> int:
    """Claim `wanted` if it is free, or with None find any port that is.

    No other Kiln process can have `wanted` from now until the server on it has stopped, or until `release_port`.
    """
    if wanted:
        _free_port(wanted, host)
        _claims[wanted] = take_claim(wanted)
        return wanted
    # To the system, a port whose server is still booting looks free.
    while not (claim := _new_claim(port := _free_port(0, host))):
        pass
    claim.close()
    return port


def release_port(port: int) -> None:
    """Give up a claim that no server took over."""
    if claim := _claims.pop(port, None):
        claim.close()


def take_claim(port: int) -> socket.socket:
    """This process's earlier claim, or a new one. It lasts until every process that has the socket has closed it."""
    if not (claim := _claims.pop(port, None) or _new_claim(port)):
        raise InputError(
            f"Port {port} is kept for a server of another Kiln run or command. Wait for it, or choose another port."
        )
    return claim


def is_sole_listener(ancestor: int, host: str, port: int) -> bool | None:
    """Whether all who could answer there descend from the process `ancestor`. None while nobody listens.

    All, because sockets with SO_REUSEPORT share a port and take its requests in turn.
    """
    try:
        with socket.create_connection((host, port), timeout=5) as probe:
            addresses = {(address, port) for address in (probe.getpeername()[0], *_ANY_ADDRESS)}
    except OSError:
        return None
    listening = (one for one in psutil.net_connections("tcp") if one.status == psutil.CONN_LISTEN)
    owners = {one.pid for one in listening if tuple(one.laddr) in addresses}
    with suppress(psutil.NoSuchProcess):
        return bool(owners) and owners <= {child.pid for child in psutil.Process(ancestor).children(recursive=True)}
    return False


def _new_claim(port: int) -> socket.socket | None:
    """A claim, or None if another holds it. An abstract socket's name is unique wherever ports are shared."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind(f"\0kiln-port-{port}")
    except OSError:
        claim.close()
        return None
    return claim


def _free_port(wanted: int, host: str) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, wanted))
        except OverflowError:
            raise InputError(f"There is no port {wanted}. Choose one from 1 to 65535.") from None
        except OSError as error:
            raise InputError(
                f"Port {wanted} on {host} cannot be used: {error.strerror}. Stop what holds it, or choose another port."
            ) from None
        return int(probe.getsockname()[1])
