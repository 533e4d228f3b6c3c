"""Conversations in OpenAI's and ShareGPT's shapes, brought to what vLLM hands to a chat template."""

import ast
import json
import reprlib
from dataclasses import dataclass, field
from typing import Any

from kiln.core.errors import InputError

ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
QUOTE_CHARACTERS = 300
PASSED_TO_TEMPLATE = ("name", "tool_call_id", "reasoning", "reasoning_content")


class RowError(Exception):
    """What is wrong with a row, and the advice. Anything that the row holds, even a key, goes in `quote` alone."""

    def __init__(self, message: str, *, quote: str | None = None) -> None:
        super().__init__(message)
        self.quote = quote and quote[:QUOTE_CHARACTERS]

    def at(self, place: str) -> InputError:
        return InputError(f"{place}: {self}", quote=self.quote)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]  # each with a `role`, and a string for `content`
    tools: list[Any] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)  # a request's `chat_template_kwargs`


def plain_name(name: object) -> str:
    """A column's or key's name, whatever its letter case and spacing: `System Prompt` is `systemprompt`."""
    return "".join(filter(str.isalnum, str(name).casefold()))


def is_turn(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {key.strip().lower() for key in value if isinstance(key, str)}
    return {"role", "content"} <= keys or {"from", "value"} <= keys or {"role", "tool_calls"} <= keys


def parse_nested(value: Any, column: str) -> Any:
    """Parse a cell that holds a list or an object, as JSON or, if pandas wrote it, as a Python literal."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    raise RowError(f"'{column}' is not JSON. Write it as JSON.", quote=reprlib.repr(value))


def read_chat(turns: Any, tools: Any = None, template_options: Any = None) -> Chat | None:
    """Read a conversation. None if nothing is said."""
    if not isinstance(turns, list):
        raise RowError("the conversation is not a list. Make it a list of messages.", quote=reprlib.repr(turns))
    messages = [_read_message(turn, number) for number, turn in enumerate(turns, 1)]
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        return None
    tools, template_options = parse_nested(tools, "tools"), parse_nested(template_options, "chat_template_kwargs")
    if not isinstance(tools or [], list) or not isinstance(template_options or {}, dict):
        raise RowError("'tools' must be a list and 'chat_template_kwargs' an object. Correct or remove them.")
    return Chat(messages, _without_nulls(tools) or None, _without_nulls(template_options) or {})


def _read_message(turn: Any, number: int) -> dict[str, Any]:
    if not isinstance(turn, dict):
        raise RowError(f"message {number} is not an object. Give it 'role' and 'content'.", quote=reprlib.repr(turn))
    fields = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = fields.get("role", fields.get("from"))
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        found, quote = ("no 'role'", None) if speaker is None else ("an unknown role", reprlib.repr(speaker))
        raise RowError(f"message {number} has {found}. Use system, user, assistant or tool.", quote=quote)
    if not is_turn(turn) and role != "assistant":
        raise RowError(f"message {number} has no 'content'. Put its text under that key.")
    content = _text_of(fields.get("content", fields.get("value", "")), number)
    message: dict[str, Any] = {"role": role, "content": content}
    message |= {key: fields[key] for key in PASSED_TO_TEMPLATE if key in fields}
    if calls := fields.get("tool_calls"):
        message["tool_calls"] = [_read_tool_call(call, number) for call in _as_list(calls)]
    return message


def _text_of(content: Any, number: int) -> str:
    """Join a message's text parts with newlines, as vLLM does. Images and audio are left out."""
    texts = []
    for part in _as_list(content):
        text = part
        if isinstance(part, dict) and ("type" in part or "text" in part):
            text = part.get("text") or part.get("refusal")
            if text is None:
                continue
        if not isinstance(text, str):
            raise RowError(
                f"message {number} has content that is not text. Make it text, or a list of parts.",
                quote=reprlib.repr(part),
            )
        texts.append(text)
    return "\n".join(texts)


def _read_tool_call(call: Any, number: int) -> dict[str, Any]:
    """Parse a call's arguments. The API carries arguments as a JSON string, but templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise RowError(f"message {number} has a tool call that names no function. Give it 'function': {{'name': ...}}.")
    arguments = _without_nulls(function.get("arguments")) or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            arguments = function["arguments"]  # models do emit broken calls, and logs keep them
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _without_nulls(value: Any) -> Any:
    """Drop null values: Parquet gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
