"""A row's tokens as vLLM's server would produce them."""

import json
import sys
from dataclasses import replace
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import Any

from kiln.core.data.chat_template import ChatTemplate, takes_parts
from kiln.core.data.chats import Chat, Message, Request, Row, RowError
from kiln.core.data.images import as_data_url, load_processor, pictured

# Far more than any tokenizer packs into a token on average, so clipping a text here changes no token that is kept.
CHARACTERS_PER_TOKEN = 64
MIN_CLIP_CHARACTERS = 1 << 16
NO_TEMPLATE = (
    "The model has no chat template, so the turns of each chat became paragraphs. If it is a chat model, "
    "copy its chat_template.jinja into its folder."
)
NO_SYSTEM_ROLE = "The chat template refuses a system message, so its text was put before the user's first turn."
NO_MEDIA = "Audio, files, and images that the model cannot take were left out of messages."
NOT_FETCHED = "Images that are neither data URLs nor files in the data's folder were left out. Kiln fetches none."


class Renderer:
    """Tokenizes rows.

    With `max_tokens`, a row's tokens beyond that many may be missing, since tokenizing them is slow.
    """

    def __init__(self, tokenizer: Any, max_tokens: int | None = None) -> None:
        self.tokenizer, self._template = tokenizer, ChatTemplate(tokenizer)
        self.clip_characters = (
            max(max_tokens * CHARACTERS_PER_TOKEN, MIN_CLIP_CHARACTERS) if max_tokens else sys.maxsize
        )
        self.departures: set[str] = set()  # a sentence for each way in which it has not done as a server would

    def tokens(self, row: Row) -> list[int]:
        """Tokenize a row, with its logged reply. Raises RowError for one that a server would refuse."""
        prompt, reply = self.prompt_and_reply(row)
        prompt += reply  # which keeps its images
        return prompt

    def with_usable_images(self, chat: Chat) -> Chat:
        """Each of its images as a data URL, and without those that cannot be had or that the model cannot take."""
        if not chat.images:
            return chat
        if not (self._processor and self.tokenizer.chat_template and takes_parts(self.tokenizer.get_chat_template())):
            self.departures.add(NO_MEDIA)
            return without_images(chat)
        messages = []
        for message in chat.messages:
            loaded = [[place, as_data_url(address, chat.folder)] for place, address in message.get("images", ())]
            self.departures |= set() if all(url for _, url in loaded) else {NOT_FETCHED}
            messages.append(message | {"images": [image for image in loaded if image[1]]} if loaded else message)
        return replace(chat, messages=messages)

    @cached_property
    def _processor(self) -> Any:
        folder = self.tokenizer.name_or_path
        return load_processor(Path(folder)) if folder else None

    def prompt_and_reply(self, row: Row) -> tuple[list[int], list[int]]:
        if isinstance(row, str):  # one that was templated already has its own BOS
            tokens, bos = self._encode(row, add_special_tokens=True), self.tokenizer.bos_token_id
            return [bos, *dropwhile(lambda token: token == bos, tokens)] if tokens[:1] == [bos] else tokens, []
        if row.request.obstacle:
            raise RowError(row.request.obstacle)
        if isinstance(row, Chat):
            prompt, reply = self._chat_text(row := self.with_usable_images(row))
            if row.images:
                return pictured(self._processor, well_formed(prompt), row.images), self._encode(
                    reply, add_special_tokens=False
                )
            return self._with_reply(prompt, reply, row.request, by_default=not self.tokenizer.chat_template)
        if isinstance(row.given, str):
            return self._with_reply(row.given, row.reply, row.request, by_default=True)
        if not 0 <= min(row.given) <= max(row.given) < len(self.tokenizer):
            raise RowError("it has token ids that the model's tokenizer does not, and so is of another model")
        return _truncated(row.given, row.request), self._encode(row.reply, add_special_tokens=False)

    def _with_reply(self, text: str, reply: str, request: Request, by_default: bool) -> tuple[list[int], list[int]]:
        """`by_default` says whether special tokens are added where the request does not say."""
        special = by_default if request.add_special_tokens is None else request.add_special_tokens
        if request.truncate_prompt_tokens and request.truncation_side != "right":
            text = text[-self.clip_characters :]
        prompt = self._encode(text, add_special_tokens=special)
        whole = self._encode(text + reply, add_special_tokens=special) if reply else prompt
        # On its own, a reply may gain a leading space. With the prompt, its first token may merge with that one's last.
        rest = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encode(reply, add_special_tokens=False)
        keeps_bos = (
            special and not request.truncation_side and self._encode("", add_special_tokens=True)[:1] == prompt[:1]
        )
        return _truncated(prompt, request, int(keeps_bos)), rest

    def _encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        text = well_formed(text[: self.clip_characters])
        return list(self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _chat_text(self, chat: Chat) -> tuple[str, str]:
        if chat.request.has_media:
            self.departures.add(NO_MEDIA)
        if not self.tokenizer.chat_template:
            self.departures.add(NO_TEMPLATE)
            return _paragraphs(chat.messages), f"\n\n{_paragraphs([chat.reply])}" if chat.reply else ""
        try:
            prompt = self._template.render(chat)
        except RowError:
            chat = replace(chat, messages=_without_system_role(chat.messages))
            prompt = self._template.render(chat)
            self.departures.add(NO_SYSTEM_ROLE)
        return prompt, self._reply_text(chat, chat.reply, prompt) if chat.reply else ""

    def _reply_text(self, chat: Chat, reply: Message, prompt: str) -> str:
        """What the model wrote after the prompt: the reply in the template's markup, up to the end of its turn."""
        content = str(reply["content"])
        if chat.request.continue_final_message:
            return content
        finished = replace(chat.request, add_generation_prompt=False)
        try:
            whole = self._template.render(replace(chat, messages=[*chat.messages, reply], request=finished))
        except RowError:
            return content
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # A template may write a past turn otherwise than the present one. Then only the reply's own part is sure.
        start = whole.rfind(content.strip()) if content.strip() else -1
        return whole[start:] if start >= 0 else content


def without_images(chat: Chat) -> Chat:
    return replace(chat, messages=[{k: v for k, v in message.items() if k != "images"} for message in chat.messages])


def well_formed(text: str) -> str:
    """JSON can hold half of a surrogate pair, as when a log cuts an emoji. Tokenizers and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _truncated(tokens: list[int], request: Request, head: int = 0) -> list[int]:
    if (most := request.truncate_prompt_tokens) is None or most >= len(tokens):
        return tokens
    return (
        tokens[:most] if request.truncation_side == "right" else [*tokens[:head], *tokens[len(tokens) - most + head :]]
    )


def _without_system_role(messages: list[Message]) -> list[Message]:
    """What clients do for a model that has no system role: put the instructions before the first user turn."""
    instructions = [message["content"] for message in messages if message["role"] in ("system", "developer")]
    others = [message for message in messages if message["role"] not in ("system", "developer")]
    if not instructions:
        return others
    first = others.pop(0) if others and others[0]["role"] == "user" else {}
    instructions += [first["content"]] if first else []
    images = {"images": [[0, address] for _, address in first["images"]]} if first.get("images") else {}
    return [{"role": "user", "content": "\n\n".join(instructions), **images}, *others]


def _paragraphs(messages: list[Message]) -> str:
    paragraphs = []
    for message in messages:
        paragraphs.append(message["content"])
        paragraphs += [
            json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", [])
        ]
    return "\n\n".join(filter(None, paragraphs))
