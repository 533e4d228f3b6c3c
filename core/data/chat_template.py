"""Apply a model's chat template as vLLM does, which first adapts the messages to what the template expects."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from types import FrameType
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, nodes

from kiln.core.data.apis.chat_completions import with_effort
from kiln.core.data.chats import Chat, Message, RowError
from kiln.core.errors import InputError

MAX_STEPS = 20_000_000  # lines of the compiled template; a chat of 1,000 turns with tools takes about 100,000
EFFORTS = ("low", "medium", "high", "xhigh", "max")
_PROBE = {"role": "user", "content": "Hi"}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        reserved = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents", "tools"}
        self._reserved = reserved | {"messages"}

    def render(self, chat: Chat) -> str:
        """Raises RowError for a chat that the template refuses."""
        request, messages, options = chat.request, chat.messages, chat.template_options
        if request.disables_thinking:
            options = with_effort(options, self._least_effort)
        if request.is_anthropic and self._wants_system_first:
            messages = _one_system_message(messages, "")
        opens = request.add_generation_prompt
        arguments = {"tools": chat.tools} | {
            str(key): value for key, value in options.items() if key not in self._reserved
        }
        try:
            source = self.tokenizer.get_chat_template(None, arguments["tools"])
            with _bounded():
                return str(
                    self.tokenizer.apply_chat_template(
                        _adapted(messages, source),
                        add_generation_prompt=chat.messages[-1]["role"] != "assistant" if opens is None else opens,
                        continue_final_message=request.continue_final_message,
                        tokenize=False,
                        **arguments,
                    )
                )
        except TemplateSyntaxError as error:
            raise InputError(
                f"The model's chat template, line {error.lineno}: {error.message}. Correct it in the checkpoint."
            ) from None
        except InputError:
            raise
        except Exception as error:  # a template is a program, and what it raises may repeat the chat
            refusal = str(error)
        raise RowError("the model's chat template refuses it", quote=refusal)

    def _attempt(self, chat: Chat) -> str | None:
        try:
            return self.render(chat)
        except RowError:
            return None

    @cached_property
    def _least_effort(self) -> str:
        """`none`, unless the template refuses that, or takes it for one of the other efforts."""
        none, *others = (self._attempt(Chat([_PROBE], None, with_effort({}, one))) for one in ("none", *EFFORTS))
        return "low" if none is None or none in others else "none"

    @cached_property
    def _wants_system_first(self) -> bool:
        return self._attempt(Chat([_PROBE | {"role": "system"}, _PROBE] * 2)) is None


def _adapted(messages: list[Message], source: str) -> list[Message]:
    if any(one["role"] == "developer" for one in messages) and not ('"developer"' in source or "'developer'" in source):
        renamed = [one | {"role": "system"} if one["role"] == "developer" else one for one in messages]
        for index, one in enumerate(renamed):
            if one["role"] == "system" and one.get("parts") and takes_parts(source):  # then empty parts count too
                renamed[index] = one | {"content": "\n".join(one["parts"])}
        messages = _one_system_message(renamed, "\n\n")
    adapted = []
    for message in map(dict, messages):
        parts, images = message.pop("parts", [message["content"]]), message.pop("images", ())
        if takes_parts(source) and parts is not None:
            listed = with_images(parts, [(place, {"type": "image"}) for place, _ in images])
            message["content"] = "\n".join(parts) if message["role"] == "tool" else listed
        adapted.append(message)
    return adapted


def with_images(texts: list[str], images: list[tuple[int, dict[str, Any]]]) -> list[dict[str, Any]]:
    """A message's parts in order. Each image comes with the number of texts before it."""
    parts: list[dict[str, Any]] = [{"type": "text", "text": text} for text in texts]
    for place, image in reversed(images):
        parts.insert(place, image)
    return parts


def _one_system_message(messages: list[Message], separator: str) -> list[Message]:
    if not any(one["role"] == "system" for one in messages[1:]):
        return messages
    text = separator.join(one["content"] for one in messages if one["role"] == "system" and one["content"])
    # vLLM hands its own joined text to any template as a string, and Anthropic's as a part.
    joined: Message = {"role": "system", "content": text} | ({"parts": None} if separator else {})
    return [joined, *(one for one in messages if one["role"] != "system")]


@lru_cache(maxsize=8)
def takes_parts(source: str) -> bool:
    """Whether a template loops over a message's content. vLLM then gives it every content as a list."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    environment: Environment = _compile_jinja_template(source).environment
    tree, lists = environment.parse(source), {"messages"}
    for _ in range(2):  # a name may be set from one that is set further down
        for assignment in tree.find_all(nodes.Assign):
            lists |= {name for name, value in _assigned(assignment) if _path(value) in lists}
    loops = list(tree.find_all(nodes.For))
    contents = {f"{_path(loop.target)}.content" for loop in loops if _path(loop.iter) in lists}
    in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        calls = [call for call in tree.find_all(nodes.Call) if _path(call.node) == macro.name]
        given = [
            (argument.name, value) for call in calls for argument, value in zip(macro.args, call.args, strict=False)
        ]
        given += [(keyword.key, keyword.value) for call in calls for keyword in call.kwargs]
        parameters = {name for name, value in given if _path(value) in contents}
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in parameters:
                return True
    return any(
        _path(loop.iter) in contents or (id(loop) not in in_macros and getattr(loop.iter, "name", "") == "content")
        for loop in loops
    )


def _assigned(assignment: nodes.Assign) -> list[tuple[str, nodes.Node]]:
    name, value = _path(assignment.target), assignment.node
    if isinstance(value, nodes.Call) and _path(value.node) == "namespace":
        return [(f"{name}.{keyword.key}", keyword.value) for keyword in value.kwargs]
    return [(name, value)]


def _path(node: nodes.Node | None) -> str:
    """An expression as a dotted name, without its filters and slices; "?" for anything else."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.NSRef():
            return f"{node.name}.{node.attr}"
        case nodes.Getattr():
            return f"{_path(node.node)}.{node.attr}"
        case nodes.Getitem(arg=nodes.Const() as key):
            return f"{_path(node.node)}.{key.value}"
        case nodes.Filter() | nodes.Test() | nodes.Getitem(arg=nodes.Slice()):
            return _path(node.node)
    return "?"


@contextmanager
def _bounded() -> Iterator[None]:
    """Stop a template that runs on. Jinja's sandbox limits one range, and not loops within loops."""
    steps, before = 0, sys.gettrace()

    def count(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal steps
        if (steps := steps + 1) > MAX_STEPS:
            raise InputError(
                f"The model's chat template runs for over {MAX_STEPS:,} steps. Correct it in the checkpoint."
            )
        return count if frame.f_code.co_filename == "<template>" else None

    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)
