"""What a row is once it has been read: a text, a chat, or the prompt of a completion request."""

from dataclasses import dataclass, field, replace
from typing import Any

from kiln.core.errors import InputError

QUOTE_CHARACTERS = 300
# With a `role`, and a string for `content`. It has `parts`, a list of strings, unless it was sent as one text.
# A user's may have `images`: for each, the number of parts before it, and its address.
Message = dict[str, Any]


class RowError(Exception):
    """What is wrong with a row, and the advice. Anything that the row holds, even a key, goes in `quote` alone."""

    def __init__(self, message: str, *, quote: str | None = None) -> None:
        super().__init__(message)
        self.quote = quote and quote[:QUOTE_CHARACTERS]

    def at(self, place: str) -> InputError:
        return InputError(f"{place}: {self}", quote=self.quote)


@dataclass(frozen=True)
class Request:
    """What a request says about its tokens, beyond its text. The names are vLLM's."""

    add_generation_prompt: bool | None = None  # None: unless the assistant spoke last
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # None: to a text, and not to a chat
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None  # None: the tokenizer cuts the start, and keeps the BOS that it adds
    is_anthropic: bool = False  # system messages move to the front, if the template wants them there
    disables_thinking: bool = False  # Anthropic's switch. The template decides which effort that is
    has_media: bool = False
    obstacle: str | None = None  # why its tokens cannot be known


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)  # as a request's `chat_template_kwargs`
    # Manifests name rows by the hash of their repr. A request is the same one whatever was replied.
    reply: Message | None = field(default=None, repr=False)
    request: Request = field(default=Request(), repr=False)
    folder: str | None = field(default=None, repr=False)  # of its file, beside which its images may lie

    @property
    def images(self) -> list[str]:
        return [address for message in self.messages for _, address in message.get("images", ())]

    @property
    def is_finished(self) -> bool:
        """Whether its last message is a whole reply."""
        asks = self.request.add_generation_prompt or self.request.continue_final_message
        return self.messages[-1]["role"] == "assistant" and not asks


@dataclass(frozen=True)
class Prompt:
    given: str | list[int]
    reply: str = ""
    request: Request = Request()


Row = str | Chat | Prompt


def clipped(row: Row, characters: int) -> Row:
    """With no text longer than that."""

    def clip(message: Message) -> Message:
        if len(message["content"]) <= characters:
            return message
        return _without_parts(message) | {"content": message["content"][:characters]}

    if isinstance(row, str):
        return row[:characters]
    if isinstance(row, Prompt):
        return replace(row, given=row.given[:characters], reply=row.reply[:characters])
    return replace(row, messages=list(map(clip, row.messages)), reply=row.reply and clip(row.reply))


def identity(row: Row) -> str | Chat:
    """What makes two rows the same request."""
    if isinstance(row, Chat):
        return Chat(list(map(_without_parts, row.messages)), row.tools, row.template_options)
    return row if isinstance(row, str) else str(row.given).strip()


def _without_parts(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "parts"}
