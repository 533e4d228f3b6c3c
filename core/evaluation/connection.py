"""Reach a server that Kiln did not start, and find out what it serves."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import httpx

from kiln.core.checkpoint.source import locate_model
from kiln.core.errors import InputError, KilnError
from kiln.core.evaluation.client import Completions, RequestError
from kiln.core.evaluation.tokenizer import load_tokenizer


@dataclass(frozen=True, eq=False)
class Endpoint:
    client: Completions
    limit: int | None  # of context, if it says
    tokenizer: Any | None
    root: str | None  # the folder or hub model that it lists as its source

    @property
    def model(self) -> str:
        return self.client.model


def server_address(url: str) -> str:
    """The address without the API's own path. It is never quoted, since a mistaken one may hold a login."""
    url = re.sub(r"(/v1(/chat)?(/completions|/models)?)?/*$", "", url.strip())
    url = url if "://" in url else f"http://{url}"
    try:
        address = httpx.URL(url)
        if address.scheme not in ("http", "https") or not address.host or address.userinfo or address.query:
            raise httpx.InvalidURL("")
    except httpx.InvalidURL:
        raise InputError(
            "Give a server as http://HOST:PORT, with no login or query. A key goes in VLLM_API_KEY."
        ) from None
    return url


def connect(url: str, model: str | None, tokenizer: str | None, api_key: str | None) -> Endpoint:
    """Check that the server answers, and find its model and tokenizer."""
    url = server_address(url)
    probe = Completions(url, model or "", api_key)
    try:
        offered = probe.models()
    except RequestError as error:
        if not (model and error.status == httpx.codes.NOT_FOUND):
            advice = "Set VLLM_API_KEY." if error.status in (401, 403) else "Check the address, and that it is up."
            raise InputError(f"{error} {advice}") from None
        offered = [{"id": model}]
    finally:
        probe.close()
    if not (entry := next((entry for entry in offered if model in (None, entry.get("id"))), None)):
        raise InputError(f"{url} does not serve {model or 'a model'}. It lists: {[one.get('id') for one in offered]}.")
    found = load_tokenizer(locate_model(tokenizer)) if tokenizer else _guess_tokenizer(entry)
    client = Completions(url, str(entry.get("id")), api_key, found.decode if found else None)
    return Endpoint(client, entry.get("max_model_len"), found, entry.get("root"))


def _guess_tokenizer(entry: dict[str, Any]) -> Any | None:
    """The tokenizer of the folder or hub model that vLLM lists as its source."""
    for name in filter(None, (entry.get("root"), entry.get("id"))):
        with suppress(KilnError, OSError, ValueError):
            return load_tokenizer(locate_model(str(name)))
    return None
