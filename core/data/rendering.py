"""A row's tokens as vLLM's server would produce them."""

import inspect
import json
import sys
from itertools import dropwhile
from typing import Any

from jinja2 import TemplateSyntaxError

from kiln.core.data.chats import Chat, RowError
from kiln.core.data.rows import Row
from kiln.core.errors import InputError

# Far more than any tokenizer packs into a token on average, so clipping a text here changes no token that is kept.
CHARACTERS_PER_TOKEN = 64
MIN_CLIP_CHARACTERS = 1 << 16


class Renderer:
    """Tokenizes rows.

    With `max_tokens`, a row's tokens beyond that many may be missing, since tokenizing them is slow.
    """

    def __init__(self, tokenizer: Any, max_tokens: int | None = None) -> None:
        self.tokenizer = tokenizer
        self.clip_characters = (
            max(max_tokens * CHARACTERS_PER_TOKEN, MIN_CLIP_CHARACTERS) if max_tokens else sys.maxsize
        )
        # Many tokenizers name a BOS that their model never sees first, so only one that is really added counts.
        self.adds_bos = self._encode("a", add_special_tokens=True)[:1] == [tokenizer.bos_token_id]
        self.reserved_options = set(inspect.signature(tokenizer.apply_chat_template).parameters) | {"messages"}

    def tokens(self, row: Row) -> list[int]:
        """Tokenize a row. Raises RowError for a chat that the model's template refuses."""
        if isinstance(row, str):
            tokens = self._encode(row, add_special_tokens=True)
        elif self.tokenizer.chat_template:
            tokens = self._encode(self._apply_template(row), add_special_tokens=False)
        else:
            tokens = self._encode(_as_plain_text(row), add_special_tokens=True)
        bos = self.tokenizer.bos_token_id
        if self.adds_bos or tokens[:1] == [bos]:
            return [bos, *dropwhile(lambda token: token == bos, tokens)]
        return tokens

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        text = well_formed(text[: self.clip_characters])
        return list(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _apply_template(self, chat: Chat) -> str:
        options = {str(key): value for key, value in chat.template_options.items() if key not in self.reserved_options}
        for messages in (chat.messages, _without_system_role(chat.messages)):
            try:
                return self.tokenizer.apply_chat_template(
                    messages,
                    tools=chat.tools,
                    add_generation_prompt=messages[-1]["role"] != "assistant",
                    tokenize=False,
                    **options,
                )
            except TemplateSyntaxError as error:
                raise InputError(
                    f"The model's chat template, line {error.lineno}: {error.message}. Correct it in the checkpoint."
                ) from None
            except Exception as error:  # a template is a program, and what it raises may repeat the chat
                refusal = str(error)
        raise RowError("the model's chat template refuses it", quote=refusal)


def well_formed(text: str) -> str:
    """JSON can hold half of a surrogate pair, as when a log cuts an emoji. Tokenizers and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _without_system_role(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """What clients do for a model that has no system role: put the instructions before the first user turn."""
    instructions = [message["content"] for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    if not instructions:
        return others
    if others and others[0]["role"] == "user":
        instructions.append(others.pop(0)["content"])
    return [{"role": "user", "content": "\n\n".join(instructions)}, *others]


def _as_plain_text(chat: Chat) -> str:
    paragraphs = []
    for message in chat.messages:
        paragraphs.append(message["content"])
        paragraphs += [
            json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", [])
        ]
    return "\n\n".join(filter(None, paragraphs))
