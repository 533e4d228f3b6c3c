"""A server process on loopback: started, awaited, and always stopped."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import httpx

from kiln.core.errors import InputError, KilnError

LOOPBACK = "127.0.0.1"
GUARD = Path(__file__).with_name("guard.py")
POLL_S = 0.2
LOG_TAIL_BYTES = 1 << 18
_EXCEPTION_LINE = re.compile(r"\b\w*(?:Error|Exception|error): .+")
# vLLM's outer process ends with these, after a worker has logged the real cause. The last two are harmless.
_NOT_A_CAUSE = ("See root cause above", "See stack trace", "initialization failed", "torchcodec", "triton_kernels")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: Mapping[str, str | None]  # changes to Kiln's own environment; None removes a variable
    port: int
    health_path: str = "/health"
    grace_s: float = 10  # between SIGTERM and SIGKILL

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"


def claim_port(wanted: int | None = None, host: str = LOOPBACK) -> int:
    """`wanted` if it is free, or with None any port that is."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, wanted or 0))
        except OverflowError:
            raise InputError(f"There is no port {wanted}. Choose one from 1 to 65535.") from None
        except OSError as error:
            raise InputError(
                f"Port {wanted} on {host} cannot be used: {error.strerror}. Stop what holds it, or choose another port."
            ) from None
        return int(probe.getsockname()[1])


class Server:
    """Starts at once; use it as a context manager. Without a `log`, its output goes to standard error."""

    def __init__(self, name: str, launch: Launch, log: Path | None = None) -> None:
        self.name, self.launch, self.log = name, launch, log
        merged = {**os.environ, **launch.env}
        if log:
            log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") if log else nullcontext(sys.__stderr__) as output:
            self._guard = subprocess.Popen(
                [sys.executable, "-I", "-S", str(GUARD), str(launch.grace_s), *launch.command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                env={key: value for key, value in merged.items() if value is not None},
                start_new_session=True,  # Ctrl-C reaches Kiln alone, which then stops servers in order
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def wait_until_ready(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        with httpx.Client(base_url=self.launch.url, timeout=5, trust_env=False) as http:
            while True:
                self.check_alive()
                try:
                    if http.get(self.launch.health_path).is_success:
                        return
                except httpx.TransportError:
                    pass
                if time.monotonic() > deadline:
                    raise KilnError(f"{self.name} did not answer within {timeout_s:g} s.{self._see_log()}")
                time.sleep(POLL_S)

    def check_alive(self) -> None:
        if (status := self._guard.poll()) is not None:
            raise KilnError(f"{self.name} ended with status {status}.{self.cause()}")

    def stop(self) -> None:
        """Bounded by the grace period. Safe to call twice."""
        if self._guard.stdin:
            self._guard.stdin.close()
        self._guard.wait()

    def cause(self) -> str:
        """The last error in the log that explains anything, and where the log is."""
        if not self.log:
            return ""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - LOG_TAIL_BYTES))
            errors = _EXCEPTION_LINE.findall(file.read().decode(errors="replace"))
        causes = [line for line in errors if not any(text in line for text in _NOT_A_CAUSE)]
        return (f" It logged: {causes[-1][:400].strip()}" if causes else "") + self._see_log()

    def _see_log(self) -> str:
        return f" (log: {self.log})" if self.log else ""
