"""A held-out chat as a prompt and its reply. One that is too long keeps its system prompt and its end."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from kiln.core.data.cells import as_object
from kiln.core.data.chat_template import with_images
from kiln.core.data.chats import Chat, Request
from kiln.core.data.rendering import Renderer, well_formed, without_images
from kiln.core.data.samples import ChatSample, PicturedChat

OPENING_TOKENS = 4  # such as an empty block of reasoning
_OTHER_TURN = {"role": "user", "content": "\N{OBJECT REPLACEMENT CHARACTER}"}


def cut_chat(renderer: Renderer, chat: Chat, max_tokens: int, max_characters: int) -> tuple[list[int], ChatSample]:
    """The tokens of its prompt and its logged reply. A long system prompt may take them beyond `max_tokens`."""
    if chat.images:  # a token cannot stand for an image, so the chat is asked once with them and once without
        tokens, sample = cut_chat(renderer, without_images(chat), max_tokens, max_characters)
        return tokens, replace(sample, pictured=_with_images(renderer, renderer.with_usable_images(chat)))
    opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), chat.messages))
    recent = [*opening, *_last_turns(chat.messages[len(opening) :], max_characters)]
    has_reply = chat.is_finished and len(recent) > len(opening) + 1
    asked = replace(chat, messages=recent[:-1], request=Request()) if has_reply else replace(chat, messages=recent)
    prompt, reply = renderer.prompt_and_reply(asked)
    whole_prompt = len(prompt) if recent == chat.messages else max_characters
    if has_reply:
        whole = renderer.tokens(replace(chat, messages=recent))
        # A template may open a past reply otherwise than a new one. Mistral's also drops the system prompt from a past
        # turn: then this is not what was served, and the original writes a reply instead.
        if (start := common_length(prompt, whole)) >= max(len(prompt) - OPENING_TOKENS, 1):
            prompt, reply = whole[:start], whole[start:]
    other = replace(chat.request, add_generation_prompt=None, continue_final_message=False)
    system = common_length(
        prompt, renderer.tokens(replace(chat, messages=[*opening, _OTHER_TURN], reply=None, request=other))
    )
    room = max(max_tokens - system, (max_tokens + 1) // 2)
    reply = reply[: max(room - (len(prompt) - system), room // 2)]
    prompt = keep_ends(prompt, system, system + room - len(reply))
    return prompt + reply, ChatSample(system, len(prompt), whole_prompt, chat_request(asked))


def _with_images(renderer: Renderer, chat: Chat) -> PicturedChat | None:
    if not chat.images:
        return None
    has_reply = chat.is_finished and len(chat.messages) > 1
    asked = replace(chat, messages=chat.messages[:-1], request=Request()) if has_reply else replace(chat, reply=None)
    reply = well_formed((chat.messages[-1] if has_reply else chat.reply or {"content": ""})["content"].strip())
    reply_tokens = len(renderer.tokenizer(reply, add_special_tokens=False, verbose=False)["input_ids"])
    return PicturedChat(chat_request(asked), len(renderer.tokens(asked)), reply, reply_tokens)


def keep_ends(tokens: list[int], head: int, most: int) -> list[int]:
    """At most that many tokens: the first `head`, and the last."""
    return tokens if len(tokens) <= most else tokens[:head] + tokens[len(tokens) - (most - head) :]


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def chat_request(chat: Chat) -> dict[str, Any]:
    """A chat as the API carries it, where a call has an id and its arguments are text."""
    messages, call_id = [], ""
    for number, message in enumerate(chat.messages):
        calls: list[dict[str, Any]] = []
        for call in message.get("tool_calls", ()):
            call_id, arguments = call.get("id") or f"call{number:03}{len(calls):02}", call["function"]["arguments"]
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, default=str)
            calls.append(call | {"id": call_id, "function": call["function"] | {"arguments": text}})
        answered = {"tool_call_id": call_id} if message["role"] == "tool" else {}
        sent: dict[str, Any] = answered | message | ({"tool_calls": calls} if calls else {})
        images = [(at, {"type": "image_url", "image_url": {"url": url}}) for at, url in sent.pop("images", ())]
        if (parts := sent.pop("parts", None)) or images:
            sent["content"] = with_images([sent["content"]] if parts is None else parts, images)
        messages.append(sent)
    tools = [
        tool | {"function": {key: value for key, value in function.items() if value is not None}} if function else tool
        for tool in chat.tools or ()
        for function in [as_object(as_object(tool).get("function"))]
    ]
    request = {"messages": messages, "tools": tools, "chat_template_kwargs": chat.template_options}
    # Through JSON, since a table's cell may hold dates, and a log half of a surrogate pair.
    text = json.dumps({key: value for key, value in request.items() if value}, default=str, ensure_ascii=False)
    return dict(json.loads(well_formed(text)))


def _last_turns(turns: list[dict[str, Any]], max_characters: int) -> list[dict[str, Any]]:
    """Drop the earliest turns of a very long chat, which would take long to tokenize. Templates want a user first."""
    size, first = 0, len(turns)
    for index in reversed(range(len(turns))):
        size += len(turns[index]["content"])
        if size > max_characters and first < len(turns):
            return turns[first:]
        first = index if turns[index]["role"] == "user" else first
    return turns
