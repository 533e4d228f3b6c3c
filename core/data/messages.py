"""Messages and tools in OpenAI's and ShareGPT's shapes, brought to what vLLM hands to a chat template."""

import json
import reprlib
from typing import Any

from kiln.core.data.cells import as_list, as_object, nested_or_text, objects_in, parse_nested
from kiln.core.data.chats import Message, RowError
from kiln.core.data.images import KINDS, references

SERVED_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call as JSON
TEXT_KEYS = ("text", "refusal", "thinking")
BILLING_HEADER = "x-anthropic-billing-header"  # a line that changes with each request, which vLLM drops


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.strip().lower() for key in value if isinstance(key, str)}
    return {"role", "content"} <= keys or {"from", "value"} <= keys or {"role", "tool_calls"} <= keys


def read_messages(turns: Any, *, as_sent: bool) -> list[Message]:
    """`as_sent` keeps the roles that vLLM would keep. A dataset's are brought to the usual four."""
    if not isinstance(turns, list):
        raise RowError("the conversation is not a list. Make it a list of messages.", quote=reprlib.repr(turns))
    return [read_message(turn, number, as_sent=as_sent) for number, turn in enumerate(turns, 1)]


def read_message(turn: Any, number: int = 1, *, as_sent: bool = True) -> Message:
    if not isinstance(turn, dict):
        raise RowError(f"message {number} is not an object. Give it 'role' and 'content'.", quote=reprlib.repr(turn))
    fields = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = str(named := fields.get("role", fields.get("from"))).strip().lower()
    if (role := speaker if as_sent and speaker in SERVED_ROLES else ROLES.get(speaker)) is None:
        found, quote = ("no 'role'", None) if named is None else ("an unknown role", reprlib.repr(named))
        raise RowError(f"message {number} has {found}. Use system, user, assistant or tool.", quote=quote)
    if not (is_turn(turn) or role == "assistant" or (as_sent and len(fields) == 1)):
        raise RowError(f"message {number} has no 'content'. Put its text under that key.")
    content, calls = fields.get("content", fields.get("value")), fields.get("tool_calls")
    if not as_sent and content is None:
        if fields.keys() & {"text", "parts"}:
            raise RowError(f"message {number} has no 'content'. Put its text under that key.")
        calls = calls or fields.get("function_call")
    if speaker in CALLING_ROLES and (called := objects_in(nested_or_text(content))):
        content, calls = None, called
    if role == "assistant" and not content and isinstance(fields.get("refusal"), str):
        content = fields["refusal"] or content
    parts = text_parts(content, number)
    if role == "system":
        parts = [rest for part in parts if (rest := _without_billing_header(part)) is not None]
    message: Message = {"role": role, "content": "\n".join(filter(None, parts))}
    message |= {"parts": parts} if len(parts) != 1 else {}
    message |= {"images": images} if role == "user" and (images := references(content)) else {}
    if role == "assistant":
        message |= {"tool_calls": [_read_call(call, number) for call in as_list(calls)]} if calls else {}
        if (reasoning := fields.get("reasoning", fields.get("reasoning_content"))) is not None:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
    passed_on = ("tool_call_id", "name") if role == "tool" else ("name",)
    return message | {key: fields[key] for key in passed_on if key in fields}


def text_parts(content: Any, number: int = 1) -> list[str]:
    """Images and audio are left out."""
    texts = []
    for part in as_list(content):
        text = part
        if isinstance(part, dict) and ("type" in part or "text" in part):
            text = next((part[key] for key in TEXT_KEYS if part.get(key) is not None), None)
            if (text := part.get("name") if part.get("type") == "tool_reference" else text) is None:
                continue
        if not isinstance(text, str):
            raise RowError(
                f"message {number} has content that is not text. Make it text, or a list of parts.",
                quote=reprlib.repr(part),
            )
        texts.append(text)
    return texts


def has_media(turns: Any) -> bool:
    """Whether they have any but the images in a user's turn."""
    kinds = {
        str(part.get("type"))
        for turn in objects_in(turns)
        for part in objects_in(turn.get("content"))
        if not (turn.get("role") == "user" and part.get("type") in KINDS)
    }
    return any(word in kind for kind in kinds for word in ("image", "audio", "video", "file", "document"))


def read_tools(tools: Any) -> list[Any] | None:
    """Each in the form and order of keys that vLLM gives it, since templates print them as JSON."""
    if not isinstance(tools := parse_nested(tools, "tools") or [], list):
        raise RowError("'tools' is not a list. Correct or remove it.")
    return [_read_tool(nested_or_text(tool)) for tool in tools] or None


def _read_tool(tool: Any) -> Any:
    if not (function := as_object(as_object(tool).get("function", tool))).get("name"):
        return tool
    deferred = {"defer_loading": tool["defer_loading"]} if function is not tool and "defer_loading" in tool else {}
    flags = {key: (deferred | function).get(key) for key in ("strict", "defer_loading")}
    described = {key: function.get(key) for key in ("name", "description", "parameters")}
    described |= {key: value for key, value in flags.items() if value is not None}
    return {"type": "function", "function": described} | {key: on for key, on in deferred.items() if on is not None}


def _read_call(call: Any, number: int) -> dict[str, Any]:
    """The API carries arguments as a JSON string, and templates get an object: an empty one, if they are broken."""
    function = as_object(as_object(call).get("function", call))
    if not function.get("name"):
        raise RowError(f"message {number} has a tool call that names no function. Give it 'function': {{'name': ...}}.")
    arguments = as_object(_json_or_none(function.get("arguments", function.get("parameters"))))
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"function": {"name": function["name"], "arguments": arguments}, "type": "function"}


def _without_billing_header(text: str) -> str | None:
    return (text.partition("\n")[2] or None) if text.startswith(BILLING_HEADER) else text


def _json_or_none(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None
