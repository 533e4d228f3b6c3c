"""Which Prefect and MLflow a run uses: the environment's, those of a running `kiln up`, or embedded ones."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace

import httpx
from filelock import FileLock, Timeout

from kiln.core.disk.files import write_json
from kiln.core.disk.home import Home
from kiln.core.errors import InputError
from kiln.core.secrets import take_secret, without_login
from kiln.serving.process.ports import LOOPBACK
from kiln.tasks.servers.prefect_profile import profile_api

PREFECT_VARIABLE = "PREFECT_API_URL"
MLFLOW_VARIABLE = "MLFLOW_TRACKING_URI"
MLFLOW_UI_VARIABLE = "KILN_MLFLOW_UI_URL"  # where a browser finds it, if not where Kiln does
PREFECT_PORT, MLFLOW_PORT = 4200, 5000
_ANNOUNCEMENT = "servers.json"
_ANNOUNCEMENT_LOCK = ".servers.lock"


@dataclass(frozen=True)
class Addresses:
    """Where Prefect and MLflow answer. None stands for embedded."""

    prefect_api: str | None = None
    mlflow: str | None = None
    prefect_ui: str | None = None  # if it is not beside the API

    @property
    def prefect_site(self) -> str:
        """Prefect's UI, or where `kiln up` will show it if no server is up now."""
        from prefect.settings import Settings

        api = without_login(self.prefect_api or f"http://{LOOPBACK}:{PREFECT_PORT}").rstrip("/")
        # Prefect knows where its Cloud has the pages of an API.
        site = os.environ.get("PREFECT_UI_URL") or self.prefect_ui or str(Settings(api={"url": api}).ui_url)
        return without_login(site).rstrip("/")

    def prefect_page(self, flow_run_id: str) -> str:
        return f"{self.prefect_site}/runs/flow-run/{flow_run_id}"

    def mlflow_page(self, experiment_id: str, run_id: str) -> str | None:
        """A run's page. None for a store of the user's that no known server shows."""
        site = os.environ.get(MLFLOW_UI_VARIABLE) or self.mlflow or f"http://{LOOPBACK}:{MLFLOW_PORT}"
        page = f"{without_login(site).rstrip('/')}/#/experiments/{experiment_id}/runs/{run_id}"
        page += "?workflowType=machine_learning"  # or MLflow opens on its pages for traces
        return page if site.startswith("http") else None


def find_addresses(home: Home) -> Addresses:
    announced = announced_addresses(home)
    api = os.environ.get(PREFECT_VARIABLE) or announced.prefect_api or profile_api()
    ui = announced.prefect_ui if api == announced.prefect_api else None
    return Addresses(api, os.environ.get(MLFLOW_VARIABLE) or announced.mlflow, ui)


def users_prefect() -> str | None:
    """The server that the environment or a profile names, once it has answered. Children then use it too."""
    if url := os.environ.get(PREFECT_VARIABLE):
        check_reachable(url, PREFECT_VARIABLE)
    elif url := profile_api():
        check_reachable(url, "The server of Prefect's profile", "set PREFECT_PROFILE=ephemeral")
        os.environ[PREFECT_VARIABLE] = url
    return url


def lasting_addresses(home: Home) -> Addresses:
    """The addresses for links, without a server that was started for this run alone."""
    found = find_addresses(home)
    is_embedded = os.environ.get("PREFECT_HOME") == str(home.prefect) and not announced_addresses(home).prefect_api
    return replace(found, prefect_api=None) if is_embedded else found


def announced_addresses(home: Home) -> Addresses:
    """Those of `kiln up`, while it holds its lock: after a crash, another program may have the port."""
    try:
        with FileLock(home.root / _ANNOUNCEMENT_LOCK, timeout=0):
            return Addresses()
    except Timeout:
        try:
            return Addresses(**json.loads((home.root / _ANNOUNCEMENT).read_bytes()))
        except FileNotFoundError:  # still starting
            return Addresses()


@contextmanager
def sole_announcer(home: Home) -> Iterator[None]:
    try:
        held = FileLock(home.root / _ANNOUNCEMENT_LOCK).acquire(timeout=1)
    except Timeout:
        raise InputError(f"`kiln up` is already running for {home.root}. Use that one, or stop it first.") from None
    with held:
        (home.root / _ANNOUNCEMENT).unlink(missing_ok=True)
        try:
            yield
        finally:
            (home.root / _ANNOUNCEMENT).unlink(missing_ok=True)


def announce(home: Home, addresses: Addresses) -> None:
    write_json(home.root / _ANNOUNCEMENT, asdict(addresses))


def check_reachable(url: str, variable: str, way_out: str | None = None) -> None:
    """Refuse a dead address, which both clients would retry for minutes. Any answer will do."""
    try:
        httpx.get(f"{url.rstrip('/')}/health", timeout=10)
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):  # each client has its own settings for certificates
            return
        raise InputError(
            f"{variable} is {without_login(url)}, where no server answers. "
            f"Start it, or {way_out or f'unset {variable}'} to use the one under KILN_HOME."
        ) from None
    except httpx.HTTPError:
        return


def bypass_proxy_for_loopback() -> None:
    """Exempt loopback from the proxy that Gaudi hosts often sit behind."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if listed != "*" and LOOPBACK not in listed:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{listed},{LOOPBACK}".lstrip(",")


def take_webhook_url() -> str | None:
    """Take the webhook out of the environment, since it is often a secret and no child needs it."""
    url = take_secret("KILN_WEBHOOK_URL")
    if url and not url.startswith(("http://", "https://")):
        raise InputError("KILN_WEBHOOK_URL must begin with https:// or http://.")
    return url
