"""Kiln's own Prefect server, on SQLite under KILN_HOME. Prefect reads its settings on import, so import it later."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from filelock import FileLock

from kiln.core.disk.home import Home
from kiln.serving.process.ports import LOOPBACK, claim_port
from kiln.serving.process.server import Launch, Server
from kiln.tasks.servers.addresses import PREFECT_VARIABLE, announced_addresses, users_prefect
from kiln.tasks.servers.exposure import ANY_ADDRESS
from kiln.tasks.servers.prefect_app import AUTH_VARIABLE

BOOT_TIMEOUT_S = 300
_KEPT_LOGS = 20


def use_prefect_under(home: Home, api_url: str) -> None:
    """Point this process, and its children, at a server of Kiln's own."""
    os.environ.update(
        {
            PREFECT_VARIABLE: api_url,
            "PREFECT_HOME": str(home.prefect),
            # PREFECT_HOME does not move these.
            "PREFECT_RESULTS_LOCAL_STORAGE_PATH": str(home.prefect / "storage"),
            "PREFECT_SERVER_MEMO_STORE_PATH": str(home.prefect / "memo_store.toml"),
            "PREFECT_UI_STATIC_DIRECTORY": str(home.prefect / "ui"),
        }
    )
    for name in ("PREFECT_PROFILE", "PREFECT_PROFILES_PATH", "PREFECT_API_KEY"):  # they belong to some other server
        os.environ.pop(name, None)
    if login := os.environ.get(AUTH_VARIABLE):
        os.environ["PREFECT_API_AUTH_STRING"] = login


def start_prefect(home: Home, port: int, *, with_ui: bool, host: str = LOOPBACK) -> Server:
    """Start the server.

    Without the UI there is no scheduler either, so a run from the command line starts no other run.
    """
    reached_at = LOOPBACK if host == ANY_ADDRESS else host
    origin = f"http://{reached_at}:{port}"
    use_prefect_under(home, f"{origin}/api")
    command = [sys.executable, "-P", "-m", "uvicorn", "--factory", "kiln.tasks.servers.prefect_app:create_app"]
    command += ["--host", host, "--port", str(port), "--log-level", "warning", "--timeout-graceful-shutdown", "2"]
    env = {
        "PREFECT_UI_ENABLED": str(with_ui),
        "PREFECT_UI_API_URL": "/api",  # under whichever name the page was opened
        "PREFECT__SERVER_EPHEMERAL": None if with_ui else "1",
        "PREFECT__SERVER_FINAL": "1",
        "PREFECT_API_BLOCKS_REGISTER_ON_START": str(with_ui),
        "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",  # a command waits for its events
        "PREFECT_SERVER_EVENTS_CAUSAL_ORDERING": "kiln.tasks.servers.prefect_ordering",
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": None,
        # The default lets any web page that the user visits start a run.
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": f"{origin},http://localhost:{port}",
    }
    for old in sorted(home.logs.glob("prefect-*.log"), key=lambda path: path.stat().st_mtime)[:-_KEPT_LOGS]:
        old.unlink(missing_ok=True)
    return Server(
        "Prefect", Launch(command, env, port, "/api/health", host=reached_at), home.logs / f"prefect-{port}.log"
    )


def migration_lock(home: Home) -> FileLock:
    """The lock that a server holds while it boots: two that migrate one database at once corrupt it."""
    return FileLock(home.prefect / ".boot.lock")


@contextmanager
def prefect_api(home: Home) -> Iterator[Callable[[], None]]:
    """Choose the server for one run. If it must be started, it boots while the caller works.

    Yields a function that returns once the server answers.
    """
    if not os.environ.get(PREFECT_VARIABLE) and (url := announced_addresses(home).prefect_api):
        use_prefect_under(home, url)
        yield lambda: None
    elif users_prefect():
        yield lambda: None
    else:
        with ExitStack() as booting:
            booting.enter_context(migration_lock(home))
            with start_prefect(home, claim_port(), with_ui=False) as server:

                def wait() -> None:
                    server.wait_until_ready(BOOT_TIMEOUT_S)
                    booting.close()

                try:
                    yield wait
                finally:
                    del os.environ[PREFECT_VARIABLE]
