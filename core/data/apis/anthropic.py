"""Anthropic's Messages API."""

from collections.abc import Iterator, Mapping
from typing import Any

from kiln.core.data.apis.chat_completions import read_chat_request
from kiln.core.data.cells import as_object, objects_in
from kiln.core.data.chats import Chat, RowError
from kiln.core.data.messages import BILLING_HEADER, has_media, text_parts

FIELDS = ("system", "thinking", "output_config", "stop_sequences", "anthropic_version")
TOOL_CHANGES = ("tool_addition", "tool_removal")
OWN_BLOCKS = ("tool_use", "tool_result", "redacted_thinking", *TOOL_CHANGES)


def is_anthropic(body: Mapping[str, Any]) -> bool:
    """Whether it has anything that only this API has. Without that, the two read alike."""
    blocks = _blocks(body)
    return (
        any(body.get(key) for key in ("output_config", "stop_sequences", "anthropic_version"))
        or isinstance(body.get("system"), list)
        or isinstance(body.get("thinking"), dict)
        or any(block.get("type") in OWN_BLOCKS or "signature" in block for block in blocks)
        or any("input_schema" in tool for tool in objects_in(body.get("tools")))
    )


def read_anthropic_request(body: Mapping[str, Any], *, as_sent: bool = True) -> Chat | None:
    if not isinstance(body["messages"], list):
        raise RowError("the conversation is not a list. Make it a list of messages.")
    turns = [{"role": "system", "content": body.get("system")}, *body["messages"]]
    is_off = as_object(body.get("thinking")).get("type") in ("disabled", "between_tools")
    chat = {
        "messages": [message for turn in turns for message in as_messages(turn)],
        "tools": [_function(tool) for tool in objects_in(body.get("tools"))],
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": None if is_off else as_object(body.get("output_config")).get("effort"),
    }
    changes_tools = any(block.get("type") in TOOL_CHANGES for block in _blocks(body))
    return read_chat_request(
        chat,
        as_sent=as_sent,
        is_anthropic=True,
        disables_thinking=is_off,
        has_media=has_media(turns),
        obstacle="it changes its tools on the way, which Kiln cannot write" if changes_tools else None,
    )


def as_messages(turn: Any) -> Iterator[Any]:
    """Each tool result is a message of its own, and comes before the rest of its turn."""
    role, content = as_object(turn).get("role"), as_object(turn).get("content")
    if role == "system":
        if text := "".join(part for part in text_parts(content) if not part.startswith(BILLING_HEADER)):
            yield {"role": role, "content": text}
        return
    if not isinstance(content, list):
        yield turn
        return

    def blocks(kind: str) -> list[dict[str, Any]]:
        return [block for block in objects_in(content) if block.get("type") == kind]

    for result in blocks("tool_result"):
        text = "\n".join(text_parts(result.get("content")))
        yield {"role": "tool", "tool_call_id": result.get("tool_use_id") or "", "content": text}
    kept = ("text", "image") if role == "user" else ("text",)
    texts = [one for one in objects_in(content) if one.get("type") in kept and (one.get("text") or one.get("source"))]
    thoughts = [str(block["thinking"]) for block in blocks("thinking") if block.get("thinking") is not None]
    calls = [
        {"id": block.get("id"), "function": {"name": block.get("name"), "arguments": block.get("input")}}
        for block in blocks("tool_use")
    ]
    if texts or role != "user":
        yield {
            "role": role,
            "content": texts,
            "reasoning": "".join(thoughts) if thoughts else None,
            "tool_calls": calls,
        }


def _blocks(body: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [block for turn in objects_in(body["messages"]) for block in objects_in(turn.get("content"))]


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    schema = as_object(tool.get("input_schema"))
    return tool | {"parameters": schema | {"type": schema.get("type", "object")}}
