"""The reply in a logged response of any of the APIs."""

from typing import Any

from kiln.core.data.apis import anthropic, responses
from kiln.core.data.cells import as_object, nested_or_text, objects_in
from kiln.core.data.chats import Message
from kiln.core.data.messages import read_message

EVENT_STREAM = ("data:", "event:")


def read_reply(cell: Any) -> Message | None:
    """None for an error, and for what is no reply that Kiln knows."""
    if (turn := _turn_in(nested_or_text(cell), cell)) is None:
        return None
    reply = read_message(next(anthropic.as_messages(turn | {"role": "assistant"})))
    return reply if reply["content"] or "tool_calls" in reply or reply.get("reasoning") else None


def _turn_in(value: Any, cell: Any) -> dict[str, Any] | None:
    response, items = as_object(value), objects_in(value)
    if isinstance(response.get("body"), dict | str):  # a batch's, or a proxy's
        return _turn_in(nested_or_text(response["body"]), None)
    if choices := objects_in(response.get("choices")):
        return as_object(choices[0].get("message")) or {"content": choices[0].get("text")}
    if items and items[0].get("role") == "assistant" and (response or not items[0].get("type")):
        return items[0]
    if (items := objects_in(response.get("output", value))) and items[0].get("type") in responses.OUTPUTS:
        return next(iter(responses.as_messages(items)), None)
    if items and items[0].get("type") in ("text", "thinking", "tool_use"):
        return {"content": items}
    # A model may write JSON too.
    is_text = isinstance(cell, str) and not cell.startswith(EVENT_STREAM) and value != {} and "error" not in response
    return {"content": cell} if is_text else None
