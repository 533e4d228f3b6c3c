"""Wait for a server as long as it gets on with its work. A large model on a few cores takes hours over one request."""

import re
import time
from collections.abc import Callable
from typing import Any

import httpcore
import httpx

STALL_S = 900  # without a sign of work. It is long enough for a Gaudi to compile a shape that warm-up did not cover
POLL_S = 30
LONGEST_S = 12 * 3600  # for one answer: other people's requests keep a server's counters moving too
# vLLM's. The last moves with each chunk of a long prompt.
_SIGNS = re.compile(r"^vllm:(prompt_tokens_total|generation_tokens_total|kv_cache_usage_perc)\b.*", re.MULTILINE)


class Patience:
    def __init__(self, http: httpx.Client) -> None:
        self._http = http

    def signs_of_work(self) -> list[str]:
        """The server's counters. Empty if it has none, or does not tell them now."""
        try:
            return [found[0] for found in _SIGNS.finditer(self._http.get("/metrics", timeout=POLL_S).text)]
        except httpx.HTTPError:
            return []

    def watch(self) -> Callable[[], bool]:
        """What says, each time that it is called, whether to wait on."""
        moved_at, signs = time.monotonic(), list[str]()

        def is_alive() -> bool:
            nonlocal moved_at, signs
            if now := self.signs_of_work():
                moved_at, signs = time.monotonic() if signs and now != signs else moved_at, now
            return time.monotonic() - moved_at < STALL_S

        return is_alive

    def trace(self, event: str, info: dict[str, Any]) -> None:
        """For httpx's extension `trace`. httpx cannot go on after a time-out, so each new connection does by itself."""
        if not event.endswith((".connect_tcp.complete", ".start_tls.complete")):
            return
        read = (stream := info["return_value"]).read

        def read_patiently(max_bytes: int, timeout: float | None = None) -> Any:
            is_alive, end = self.watch(), time.monotonic() + LONGEST_S
            while True:
                try:
                    return read(max_bytes, POLL_S)
                except httpcore.ReadTimeout:
                    if not is_alive() or time.monotonic() > end:
                        raise

        stream.read = read_patiently
