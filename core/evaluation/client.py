"""The completions API of an OpenAI-compatible server."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from kiln.core.errors import KilnError

# Long enough for a Gaudi to compile a shape that warm-up did not cover.
REQUEST_TIMEOUT_S = 900


class Completions:
    def __init__(self, url: str, model: str) -> None:
        self._model = model
        # A proxy named in the environment has no business with a loopback server.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._http = httpx.Client(base_url=url, timeout=REQUEST_TIMEOUT_S, trust_env=False, limits=limits)

    def close(self) -> None:
        self._http.close()

    def complete(self, prompt: list[int], **options: Any) -> dict[str, Any]:
        """The first choice of a greedy completion."""
        with self._post(prompt, options) as response:
            return json.loads(response.read())["choices"][0]

    def stream(self, prompt: list[int], **options: Any) -> Iterator[dict[str, Any]]:
        """Each chunk as it arrives. The last has no choices, and holds the token counts."""
        with self._post(prompt, options | {"stream": True, "stream_options": {"include_usage": True}}) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise KilnError(f"The server failed in the middle of a request: {chunk['error']}")
                    yield chunk

    @contextmanager
    def _post(self, prompt: list[int], options: dict[str, Any]) -> Iterator[httpx.Response]:
        # The penalty is named because a model's generation_config.json may set one.
        body = {"model": self._model, "prompt": prompt, "temperature": 0, "repetition_penalty": 1.0, **options}
        try:
            with self._http.stream("POST", "/v1/completions", json=body) as response:
                if response.is_error:
                    detail = response.read().decode(errors="replace")[:300]
                    raise KilnError(f"The server answered a request with status {response.status_code}: {detail}")
                yield response
        except httpx.HTTPError as error:
            raise KilnError(f"A request to {self._http.base_url} failed: {error!r}.") from None
