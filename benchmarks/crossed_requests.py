"""A middleware for vLLM's server: a request that meets another in flight ends in that one's tokens, as if a batch had
mixed up its rows. One request at a time is answered rightly."""

import json
from typing import Any

CROSSED_TOKENS = 8
in_flight: list[list[int]] = []


async def cross_requests(request: Any, call_next: Any) -> Any:
    body = await request.json() if request.url.path == "/v1/completions" else {}
    if not isinstance(prompt := body.get("prompt"), list) or body.get("stream"):
        return await call_next(request)
    if in_flight:
        crossed = prompt[:-CROSSED_TOKENS] + in_flight[-1][-CROSSED_TOKENS:]
        request._body = json.dumps(body | {"prompt": crossed}).encode()
    in_flight.append(prompt)
    try:
        return await call_next(request)
    finally:
        in_flight.remove(prompt)
