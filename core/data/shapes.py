"""The shapes that a row may have, each found by the column that holds its content."""

import json
import re
import reprlib
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kiln.core.data.apis import anthropic, chat_completions, responses
from kiln.core.data.calls import api_of, is_request
from kiln.core.data.cells import as_list, as_object, nested_or_text, objects_in, parse_nested, tidy, without_nulls
from kiln.core.data.chats import Chat, Prompt, Row, RowError
from kiln.core.data.fields import Fields
from kiln.core.data.messages import is_turn, text_parts

SYSTEM_COLUMNS = ("systemprompt", "system")
ANSWER_COLUMNS = ("output", "response", "completion", "answer", "chosen")
PARAMETER_COLUMNS = ("modelparameters", "optionalparams")  # where LiteLLM and Langfuse keep the rest of a request
REQUEST_FIELDS = (*chat_completions.FIELDS, *anthropic.FIELDS, *responses.FIELDS)
SIDE_COLUMNS = (
    *(*SYSTEM_COLUMNS, *ANSWER_COLUMNS, *PARAMETER_COLUMNS, "context", "history", "attentionmask"),
    *(key.replace("_", "") for key in REQUEST_FIELDS),
)
TEMPLATE_MARK = re.compile(r"<\|[^|]{1,40}\|>|<\uff5c|\[INST\]|<start_of_turn>|### (Instruction|Response|Assistant)")
REDACTED = "redacted-by-litellm"
_SAVED: TypeAdapter[Chat | Prompt] = TypeAdapter(Chat | Prompt)


def as_record(row: Row) -> dict[str, Any]:
    """A row as JSON, from which it is read again unchanged. A table's cell may hold dates, which become text."""
    return {"text": row} if isinstance(row, str) else {"kiln_row": json.loads(json.dumps(asdict(row), default=str))}


def read_value(value: Any, fields: Fields) -> list[Row]:
    """Texts, a chat or token ids, under any heading."""
    nested = nested_or_text(value)
    if isinstance(nested, list) and nested and (all(map(is_turn, nested)) or (nested is value and is_turn(nested[0]))):
        return _chat(nested, fields)
    prompts = _listed(value)
    if not isinstance(prompts, list) or not all(isinstance(one, str) or _is_token_ids(one) for one in prompts):
        advice = "If pandas wrote the file, use to_json(orient='records')." if isinstance(value, dict) else None
        raise RowError(
            f"its content is neither text nor messages. {advice or 'Make it a string, or remove the row.'}",
            quote=reprlib.repr(value),
        )
    return [tidy(one) if isinstance(one, str) else Prompt(one) for one in prompts if str(one).strip()]


def _conversation(value: Any, fields: Fields) -> list[Row]:
    """OpenAI's, Anthropic's and ShareGPT's. LiteLLM keeps the input of every API under `messages`."""
    if (api := api_of(fields)).endswith("responses"):
        return _input(value, fields)
    if "text_completion" in api and isinstance(nested_or_text(value), str):
        return _prompt(value, fields)
    return [] if value == REDACTED else _chat(parse_nested(value, "messages") or [], fields)


def _text(value: Any, fields: Fields) -> list[Row]:
    """Beside a system prompt it is the user's turn, unless a template has been applied to it already."""
    if not isinstance(value, str) or fields.filled.isdisjoint(SYSTEM_COLUMNS):
        return read_value(value, fields)
    if TEMPLATE_MARK.search(value) or _system_prompt(fields) in value:
        return [tidy(value)]
    return _question(value, fields)


def _question(value: Any, fields: Fields) -> list[Row]:
    rows = read_value(value, fields)
    return _chat([_turn("user", value)], fields) if isinstance(value, str) and isinstance(rows[0], str) else rows


def _prompt(value: Any, fields: Fields) -> list[Row]:
    """A completion request, or a dataset's prompt with its answer, each as a text or as messages."""
    rows, answer = read_value(value, fields), _answer(fields, peek=True)
    is_chat = any(isinstance(row, Chat) for row in rows)
    if (
        (turns := objects_in(nested := nested_or_text(answer)))
        and isinstance(nested, list)
        and all(map(is_turn, turns))
    ):
        asked = nested_or_text(value) if is_chat else [_turn("user", value)]
        _answer(fields)
        return _chat([*asked, *turns] if turns[0].get("role") == "assistant" else turns, fields)  # some repeat it
    if is_chat or not fields.filled.isdisjoint(SYSTEM_COLUMNS):
        return _text(value, fields)
    if is_request(fields):
        options = chat_completions.read_token_options(_body(fields))
        return [Prompt(one, request=options) for one in _listed(value) if one]
    if not (isinstance(value, str) and isinstance(answer, str)):
        return rows
    if "completion" in fields.filled or TEMPLATE_MARK.search(value):
        return [tidy(value + _answer(fields))]
    return _question(value, fields)


def _alpaca(value: Any, fields: Fields) -> list[Row]:
    history = as_list(nested_or_text(fields.take("history")))
    pairs = [zip(("user", "assistant"), pair, strict=False) for pair in history if isinstance(pair, list)]
    turns = [_turn(role, text) for pair in pairs for role, text in pair] or objects_in(history)
    fields.taken -= set() if turns else {"history"}
    asked = [_turn("user", text)["content"] for text in (value, fields.take("input", "context")) if text is not None]
    answered = [] if (answer := _answer(fields)) is None else [_turn("assistant", answer)]
    return _chat([*turns, _turn("user", "\n".join(asked)), *answered], fields)


def _input(value: Any, fields: Fields) -> list[Row]:
    """The Responses API's, Langfuse's, or half of a pair of input and output."""
    items = objects_in(nested := nested_or_text(value))
    is_responses = (
        api_of(fields).endswith("responses")
        or "instructions" in fields.filled
        or any(item.get("type") in (*responses.OUTPUTS, *responses.RESULTS) for item in items)
    )
    is_chat = isinstance(nested, list) and bool(items) and "role" in items[0]
    if is_responses or (
        is_request(fields) and (isinstance(value, str) or is_chat) and not _is_observed_chat(fields, items)
    ):
        given = nested if isinstance(nested, list) and items else value
        return _rows(responses.read_responses_request(_body(fields) | {"input": given}))
    if is_chat:
        # LangChain's traces list the tools as further messages.
        tools = [
            item["content"]
            for item in items
            if item.get("role") == "tool" and "function" in as_object(item.get("content"))
        ]
        return _chat([item for item in items if not any(item.get("content") is tool for tool in tools)], fields, tools)
    if fields.column:
        return _text(value, fields)
    if is_request(fields):  # only embeddings take a list of texts
        return []
    return _question(value, fields)


def _is_observed_chat(fields: Fields, items: list[dict[str, Any]]) -> bool:
    """Langfuse has a chat's messages under `input`, and its record is no request itself."""
    return bool(items) and not fields.filled.isdisjoint(("type", "traceid", "output", *PARAMETER_COLUMNS))


def _token_ids(value: Any, fields: Fields) -> list[Row]:
    ids, mask = nested_or_text(value), as_list(nested_or_text(fields.take("attentionmask")))
    if _is_token_ids(ids) and len(mask) == len(ids):
        ids = [token for token, counts in zip(ids, mask, strict=True) if counts]
    return read_value(ids, fields)


def _saved(value: Any, fields: Fields) -> list[Row]:
    try:
        return [_SAVED.validate_python(value)]
    except ValidationError:
        raise RowError("this copy of a request is damaged. Delete the file.") from None


def _chat(turns: Any, fields: Fields, tools: list[Any] | None = None) -> list[Row]:
    as_sent = is_request(fields) and fields.filled.isdisjoint(("conversation", "conversations", "instruction"))
    body = _body(fields) | {"messages": turns} | ({"tools": tools} if tools else {})
    body = body if as_sent else without_nulls(body | {"messages": None}) | {"messages": turns}
    if api_of(fields).endswith("messages") or anthropic.is_anthropic(body):
        return _rows(anthropic.read_anthropic_request(body, as_sent=as_sent))
    chat = chat_completions.read_chat_request(body, as_sent=as_sent)
    fields.taken -= {"reasoning", "thinking", "instructions"}  # fields of other APIs, or a dataset's own text
    if chat and (system := _system_prompt(fields)) and chat.messages[0]["role"] == "system":
        fields.taken -= set() if system in chat.messages[0]["content"] else set(SYSTEM_COLUMNS)
    elif chat and system:
        text = body["system"] if as_sent and isinstance(body.get("system"), str) else system
        chat = replace(chat, messages=[{"role": "system", "content": text}, *chat.messages])
    return [] if chat and chat.messages[-1]["content"] == REDACTED else _rows(chat)


def _body(fields: Fields) -> dict[str, Any]:
    """The fields of the request but its content, wherever the record keeps them."""
    holders = [fields.outer, fields] if fields.outer else [fields]
    kept = {
        key: value for one in holders for key, value in as_object(nested_or_text(one.take(*PARAMETER_COLUMNS))).items()
    }
    body = kept | as_object(kept.get("extra_body")) | as_object(fields.peek("extrabody")) | fields.body(REQUEST_FIELDS)
    return body | {key: nested_or_text(body[key]) for key in ("tools", "reasoning", "thinking") if key in body}


def _answer(fields: Fields, *, peek: bool = False) -> Any:
    """A dataset's reply. A column that is named is read alone."""
    if fields.column:
        return None
    name = next((name for name in ANSWER_COLUMNS if name in fields.filled), "")
    return fields.peek(name) if peek else fields.take(name)


def _system_prompt(fields: Fields) -> str:
    system = fields.take(*SYSTEM_COLUMNS)
    try:
        return tidy("".join(text_parts(system)))
    except RowError:
        raise RowError("the system prompt is not text. Make it a string.", quote=reprlib.repr(system)) from None


def _turn(role: str, text: Any) -> dict[str, Any]:
    if isinstance(text, list | dict):
        raise RowError(f"the {role}'s turn is not text. Make it a string.", quote=reprlib.repr(text))
    return {"role": role, "content": tidy(str(text))}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) or _is_token_ids(value) else value


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _rows(chat: Chat | None) -> list[Row]:
    return [chat] if chat else []


Reader = Callable[[Any, Fields], list[Row]]
# Where a record fills several of these columns, the first wins.
SHAPES: dict[str, Reader] = {
    "kilnrow": _saved,
    "messages": _conversation,
    "conversations": _conversation,
    "conversation": _conversation,
    "question": _question,
    "text": _text,
    "prompt": _prompt,
    "instruction": _alpaca,
    "input": _input,
    "prompttokenids": _token_ids,
    "inputids": _token_ids,
}
OTHER_COLUMN: Reader = _text
