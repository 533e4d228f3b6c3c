"""OpenAI's Chat Completions, with the fields that vLLM adds. The other APIs are turned into this one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kiln.core.data.cells import parse_nested
from kiln.core.data.chats import Chat, Request, RowError
from kiln.core.data.messages import has_media, read_messages, read_tools

OWN_TEMPLATE = "it brings a chat template of its own, which vLLM refuses by default"
# Those that reach the template or the tokenizer.
FIELDS = (
    *("tools", "documents", "chat_template", "chat_template_kwargs", "reasoning_effort", "add_generation_prompt"),
    *("continue_final_message", "add_special_tokens", "truncate_prompt_tokens", "truncation_side"),
)


def read_chat_request(
    body: Mapping[str, Any], *, as_sent: bool = True, sorts_calls: bool = True, **settings: Any
) -> Chat | None:
    """None if nothing is said. Without `as_sent` it is a dataset's chat, whose last message may be the reply."""
    messages = read_messages(body["messages"], as_sent=as_sent)
    if not any(message["content"].strip() or message.keys() & {"tool_calls", "images"} for message in messages):
        return None
    # Validation puts a call's arguments before its name, and some templates print it as JSON.
    for call in (call for message in messages for call in message.get("tool_calls", ()) if sorts_calls):
        call["function"] = dict(sorted(call["function"].items()))
    options = parse_nested(body.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(options, dict):
        raise RowError("'chat_template_kwargs' is not an object. Correct or remove it.")
    given = {
        "documents": parse_nested(body.get("documents"), "documents"),
        "reasoning_effort": body.get("reasoning_effort"),
    }
    options = with_effort(options | _set(given), given["reasoning_effort"])
    continues = bool(_flag(body, "continue_final_message"))
    opens = _flag(body, "add_generation_prompt")
    if opens is None and as_sent and messages[-1]["role"] == "assistant":
        opens = not continues
    request = replace(
        read_token_options(body),
        add_generation_prompt=opens,
        continue_final_message=continues,
        has_media=has_media(body["messages"]),
        obstacle=OWN_TEMPLATE if body.get("chat_template") or options.get("chat_template") else None,
    )
    tools = read_tools(body.get("tools"))
    return Chat(messages, tools, _set(options), request=replace(request, **_set(settings)))


def with_effort(options: dict[str, Any], effort: str | None) -> dict[str, Any]:
    return {"enable_thinking": effort != "none"} | options | {"reasoning_effort": effort} if effort else options


def read_token_options(body: Mapping[str, Any]) -> Request:
    """The fields that a completion request has too."""
    most = str(body.get("truncate_prompt_tokens"))  # -1 stands for the served limit, which no sample exceeds
    return Request(
        add_special_tokens=_flag(body, "add_special_tokens"),
        truncate_prompt_tokens=int(most) if most.isascii() and most.isdecimal() and len(most) < 10 else None,
        truncation_side=next((side for side in ("left", "right") if side == body.get("truncation_side")), None),
    )


def _flag(body: Mapping[str, Any], key: str) -> bool | None:
    """In a table it is a word."""
    return None if body.get(key) is None else str(body[key]).lower() in ("true", "1")


def _set(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value not in (None, "auto")}
