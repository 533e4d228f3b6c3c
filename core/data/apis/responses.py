"""OpenAI's Responses API."""

import json
from collections.abc import Mapping
from typing import Any

from kiln.core.data.apis.chat_completions import read_chat_request
from kiln.core.data.cells import as_list, as_object, objects_in
from kiln.core.data.chats import Chat

FIELDS = ("instructions", "reasoning", "previous_response_id")
CALLS, RESULTS = ("function_call", "custom_tool_call"), ("function_call_output", "custom_tool_call_output")
OUTPUTS = ("message", "reasoning", *CALLS)
# The function that vLLM shows the model in place of a tool that takes free text.
FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


def read_responses_request(body: Mapping[str, Any]) -> Chat | None:
    given = body["input"]
    items = [{"role": "user", "content": given}] if isinstance(given, str) else objects_in(given)
    opening = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    kinds = [item.get("type") or "message" for item in items]
    continues = kinds[-1:] in (["message"], ["reasoning"]) and items[-1].get("status") in ("in_progress", "incomplete")
    tools, obstacle = objects_in(body.get("tools")), None
    if any(kind not in (*OUTPUTS, *RESULTS) for kind in kinds) or any(
        tool.get("execution") == "client" for tool in tools
    ):
        obstacle = "it uses a built-in tool, whose turns Kiln cannot write"
    if body.get("previous_response_id"):
        obstacle = "its earlier turns were kept by the server, and are not in the request"
    chat = {
        "messages": [*opening, *as_messages(items)],
        "tools": [function for tool in tools for function in _functions(tool)],
        "chat_template_kwargs": body.get("chat_template_kwargs"),
        "reasoning_effort": as_object(body.get("reasoning")).get("effort"),
        "continue_final_message": continues,
        "add_special_tokens": True,  # so vLLM gives two BOS where the template has one too
        "add_generation_prompt": False if continues else None,
    }
    return read_chat_request(chat, sorts_calls=False, obstacle=obstacle)


def as_messages(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are items of their own, and join into one message."""
    messages: list[dict[str, Any]] = []

    def assistant(lacking: str | None = None) -> dict[str, Any]:
        if not messages or messages[-1].get("role") != "assistant" or lacking in messages[-1]:
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if (kind := item.get("type") or "message") in CALLS:
            free_text = json.dumps({"input": item.get("input") or ""})
            name = "__".join(str(item[key]) for key in ("namespace", "name") if item.get(key))
            function = {"name": name, "arguments": item.get("arguments") if kind == "function_call" else free_text}
            assistant().setdefault("tool_calls", []).append({"id": item.get("call_id"), "function": function})
        elif kind in RESULTS:
            messages.append({"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")})
        elif kind == "reasoning":
            assistant("reasoning")["reasoning"] = _first_text(item.get("content") or item.get("summary"))
        elif kind == "message" and item.get("role") == "assistant":
            assistant("content")["content"] = _first_text(item.get("content"))
        elif kind == "message":
            messages.append(item)
    return messages


def _first_text(content: Any) -> Any:
    """vLLM reads no further."""
    first = next(iter(as_list(content)), "")
    return first.get("text", "") if isinstance(first, dict) else first


def _functions(tool: dict[str, Any]) -> list[dict[str, Any]]:
    if tool.get("type") == "namespace":
        inner = [one for one in objects_in(tool.get("tools")) if one.get("type") == "function"]
        return [one | {"name": f"{tool.get('name')}__{one.get('name')}"} for one in inner]
    if tool.get("type") == "custom":
        return [{"name": tool.get("name"), "description": tool.get("description"), "parameters": FREE_TEXT}]
    return [tool] if tool.get("type") == "function" else []
