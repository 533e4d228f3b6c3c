"""The completions and chat APIs of an OpenAI-compatible server, using of vLLM's extensions what the server accepts."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from kiln.core.errors import InputError, KilnError
from kiln.core.evaluation.patience import STALL_S, Patience

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_PROBE = [32, 33, 34]  # tokens of any vocabulary
# Some servers answer 500 to an option that they do not support.
_REFUSALS = (400, 404, 422, 500, 501)
# vLLM answers 400, as if the request were at fault, when a NaN keeps it from writing its JSON.
_NAN = re.compile(r"\bnan\b|not JSON compliant", re.IGNORECASE)
_CHAT = "/v1/chat/completions"
PROMPT_LOGPROBS = frozenset({"prompt_logprobs", "echo"})
ALL_LOGPROBS = PROMPT_LOGPROBS | {"logprobs"}


class RequestError(KilnError):
    def __init__(self, message: str, status: int = 0, *, quote: str | None = None) -> None:
        super().__init__(message, quote=quote)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the server does not take such a request, as opposed to being down or out of memory."""
        return self.status in _REFUSALS


class Completions:
    def __init__(
        self, url: str, model: str, api_key: str | None = None, decode: Callable[[list[int]], str] | None = None
    ) -> None:
        """`decode` turns prompts into text, for a server that takes no token ids."""
        self.url, self.model, self._decode = url, model, decode
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.why_withheld = ""  # as sentences, if some options are
        self._withheld: set[str] = set()
        self.broken: set[str] = set()  # options on which it failed, and which it did not merely refuse
        self._accepted: dict[str, bool] = {}
        self._http = httpx.Client(
            base_url=url,
            headers=self.headers,
            timeout=httpx.Timeout(STALL_S, connect=10),
            trust_env=httpx.URL(url).host not in _LOOPBACK,  # a proxy has no business with a loopback server
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
        self.patience = Patience(self._http)

    def close(self) -> None:
        self._http.close()

    def models(self) -> list[dict[str, Any]]:
        with self._send("GET", "/v1/models", None) as response:
            return [entry for entry in _parse(response.read()).get("data") or [] if isinstance(entry, dict)]

    def version(self) -> str | None:
        """vLLM's version, if the server tells it."""
        with suppress(KilnError), self._send("GET", "/version", None) as response:
            return found[:40] if isinstance(found := _parse(response.read()).get("version"), str) else None
        return None

    def withhold(self, options: frozenset[str], why: str) -> None:
        """Never send these options, not even to ask whether it takes them."""
        self._withheld, self.why_withheld = self._withheld | options, why

    def complete(self, prompt: list[int], **options: Any) -> dict[str, Any]:
        """The first choice of a greedy completion."""
        with self._post(prompt, options) as response:
            return _answer(response)["choices"][0]

    def chat(self, request: dict[str, Any], **options: Any) -> dict[str, Any]:
        """The whole answer to a chat. It is greedy, and the model's other defaults apply, as they do for users."""
        with self._send("POST", _CHAT, self._body(request | options)) as response:
            return _answer(response)

    def stream_chat(self, request: dict[str, Any], **options: Any) -> Iterator[dict[str, Any]]:
        options |= self.optional(stream_options={"include_usage": True}) | {"stream": True}
        with self._send("POST", _CHAT, self._body(request | options)) as response:
            yield from _chunks(response)

    def stream(self, prompt: list[int], **options: Any) -> Iterator[dict[str, Any]]:
        """Yield each chunk as it arrives. The last may have no choices, and hold the token counts."""
        counting = self.optional(stream_options={"include_usage": True})
        with self._post(prompt, options | counting | {"stream": True}) as response:
            yield from _chunks(response)

    def optional(self, **options: Any) -> dict[str, Any]:
        """Those of these options that the server accepts. It is asked once about each."""
        return {name: value for name, value in options.items() if self._accepts(name, value)}

    def _accepts(self, name: str, value: Any) -> bool:
        if name in self._withheld:
            return False
        if (key := f"{name}={value}") not in self._accepted:
            streams = {"stream": True} if name == "stream_options" else {}
            self._accepted[key] = self._tries({"prompt": self._spelled(_PROBE), name: value, **streams})
        return self._accepted[key]

    @property
    def takes_tokens(self) -> bool:
        if "prompt" not in self._accepted:
            takes_tokens = self._tries({"prompt": _PROBE})
            if not takes_tokens:  # if text fails too, the server's own words say why
                with self._send("POST", "/v1/completions", self._body({"prompt": "Hello", "max_tokens": 1})):
                    pass
            self._accepted["prompt"] = takes_tokens
        return self._accepted["prompt"]

    def _tries(self, fields: dict[str, Any]) -> bool:
        try:
            with self._send("POST", "/v1/completions", self._body({"max_tokens": 1, **fields})) as response:
                response.read()
        except RequestError as error:
            if not error.is_refusal:
                raise
            if error.status == httpx.codes.INTERNAL_SERVER_ERROR or _NAN.search(error.quote or ""):
                self.broken.update(fields)
            return False
        return True

    def _spelled(self, prompt: list[int]) -> list[int] | str:
        if self.takes_tokens:
            return prompt
        if self._decode is None:
            raise InputError("The server takes no token ids as a prompt. Name the model's tokenizer with --tokenizer.")
        return self._decode(prompt)

    def _body(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {"model": self.model, "temperature": 0, **fields}

    @contextmanager
    def _post(self, prompt: list[int], options: dict[str, Any]) -> Iterator[httpx.Response]:
        # The penalty is named because a model's generation_config.json may set one.
        body = self._body({"prompt": self._spelled(prompt), **self.optional(repetition_penalty=1.0), **options})
        with self._send("POST", "/v1/completions", body) as response:
            yield response

    @contextmanager
    def _send(self, method: str, path: str, body: dict[str, Any] | None) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, json=body, extensions={"trace": self.patience.trace}) as response:
                if not response.is_success:
                    status, detail = response.status_code, response.read().decode(errors="replace")[:300]
                    # A server may repeat the prompt that it refuses.
                    raise RequestError(f"The server answered a request with status {status}.", status, quote=detail)
                yield response
        except httpx.HTTPError as error:
            address = self._http.base_url.copy_with(userinfo=b"", query=None)
            if isinstance(error, httpx.ReadTimeout):
                raise RequestError(f"{address} gave no answer, and no sign of working on one. See its log.") from None
            raise RequestError(f"A request to {address} failed: {error!r}.") from None


def _answer(response: httpx.Response) -> dict[str, Any]:
    if not (answer := _parse(response.read())).get("choices"):
        raise KilnError("The server answered a request without a completion.")
    return answer


def _chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    for line in _lines(response):
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
            if (chunk := _parse(data)).get("error"):
                raise KilnError("The server failed in the middle of a request.", quote=str(chunk["error"])[:300])
            yield chunk


def _lines(response: httpx.Response) -> Iterator[bytes]:
    """Split at line feeds alone. httpx also splits at U+0085, U+2028 and U+2029, which vLLM sends raw in JSON."""
    rest = b""
    for block in response.iter_bytes():
        *whole, rest = (rest + block).split(b"\n")
        yield from whole
    yield rest


def _parse(text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise KilnError("The server's answer is not a JSON object. Is this an OpenAI-compatible server?")
    return value
