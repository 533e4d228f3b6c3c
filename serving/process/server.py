"""A server process on loopback: started, awaited, and always stopped."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import httpx

from kiln.core.disk.in_use import held_in_use
from kiln.core.errors import KilnError
from kiln.serving.process.ports import LOOPBACK, is_sole_listener, take_claim
from kiln.serving.process.server_log import ServerLog

GUARD = Path(__file__).with_name("guard.py")
POLL_S = 0.2
AT_ONCE_S = 2
KILL_WAIT_S = 30  # a process that is stuck in a driver outlives even SIGKILL
STANDARD_ERROR = 2


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str | None]  # changes to Kiln's own environment; None removes a variable
    port: int
    health_path: str = "/health"
    grace_s: float = 10  # between SIGTERM and SIGKILL
    ready_marker: Path | None = None  # created once the server answers
    host: str = LOOPBACK
    reads: tuple[Path, ...] = ()  # folders that pruning must leave while it runs
    site: Mapping[str, str] = field(default_factory=dict)  # files that `site.with_site` puts on its path
    check_boot: Callable[[], None] | None = None  # raises if the server that answers must not be used

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"


class Server:
    """A server that starts at once and stops with its `with` block. Without a `log`, it writes to standard error."""

    def __init__(self, name: str, launch: Launch, log: Path | None = None, locks: tuple[int, ...] = ()) -> None:
        """`locks` are descriptors that stay open until the server and all its workers have ended."""
        self.name, self.launch, self.log = name, launch, log
        self.boot_s: float | None = None  # stays None if it was ready before anyone waited for it
        self._started_at = time.monotonic()
        merged = {**os.environ, **launch.env}
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as held:
            if launch.port:  # the guard keeps the claim too, should Kiln be killed
                locks += (held.enter_context(take_claim(launch.port)).fileno(),)
            for folder in launch.reads:
                held.enter_context(held_in_use(folder))
            copy = log.open("wb", buffering=0) if log else os.fdopen(os.dup(STANDARD_ERROR), "wb", buffering=0)
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", str(GUARD), str(launch.grace_s), *launch.command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={key: value for key, value in merged.items() if value is not None},
                pass_fds=locks,
                start_new_session=True,  # Ctrl-C reaches Kiln alone, which then stops servers in order
            )
            self._held = held.pop_all()
        assert self._guard.stdout
        self.output = ServerLog(self._guard.stdout, copy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(
        self, timeout_s: float = math.inf, *, stall_s: float = math.inf, on_step: Callable[[str], None] | None = None
    ) -> None:
        """Wait for its first answer: `timeout_s` in all, and `stall_s` since its log last showed something new."""
        deadline, told = time.monotonic() + timeout_s, ""
        waited = time.monotonic() - self._started_at < AT_ONCE_S  # even if the first request is answered
        with httpx.Client(base_url=self.launch.url, timeout=5, trust_env=False) as http:
            while not self._answers(http):
                now, step, waited = time.monotonic(), self.output.last_step, True
                if now > deadline:
                    raise KilnError(f"{self.name} did not answer within {timeout_s:g} s.{self._see_log()}")
                if now > self.output.progressed_at + stall_s:
                    last = f"Its last step: {step}" if step else "It logged nothing."
                    raise KilnError(
                        f"{self.name} made no progress for {stall_s:g} s while booting; serving.boot_timeout_s, or "
                        f"--boot-timeout for `kiln serve`, sets that time. {last}{self.cause()}"
                    )
                if on_step and step != told:
                    on_step(told := step)
                time.sleep(POLL_S)
        if waited:
            self.boot_s = time.monotonic() - self._started_at
        if self.launch.check_boot:
            self.launch.check_boot()
        if self.launch.ready_marker:
            self.launch.ready_marker.touch()

    def check_alive(self) -> None:
        if (status := self._guard.poll()) is not None:
            self.output.wait_for_end(2)
            killed = " Most often the system killed it for lack of memory." if status == 128 + signal.SIGKILL else ""
            raise KilnError(f"{self.name} ended with status {status}.{killed}{self.cause()}")

    def check_own_port(self) -> bool:
        """Whether it listens yet. Raises if it has ended, or if answers at its address could be another's."""
        is_own = is_sole_listener(self._guard.pid, self.launch.host, self.launch.port)
        self.check_alive()
        if is_own is False:
            raise KilnError(
                f"A process other than {self.name} listens on port {self.launch.port}, so no answer from there is "
                "trusted. Stop that process, or choose another port."
            )
        return bool(is_own)

    def stop(self) -> None:
        """Stop it, by force after the grace period. Safe to call twice."""
        if self._guard.stdin:
            self._guard.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # the guard then stays, and keeps the cards locked
            self._guard.wait(self.launch.grace_s + KILL_WAIT_S)
        self.output.wait_for_end(2)
        self._held.close()

    def cause(self) -> str:
        """The last error in the log that explains anything, and where the log is."""
        found = self.output.cause()
        return (f" It logged: {found}" if found else "") + self._see_log()

    def _answers(self, http: httpx.Client) -> bool:
        try:
            return self.check_own_port() and http.get(self.launch.health_path).is_success
        except httpx.TransportError:
            return False

    def _see_log(self) -> str:
        return f" (log: {self.log})" if self.log else ""
