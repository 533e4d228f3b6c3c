"""Tokenized samples, with an account of how they were drawn."""

import json
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from kiln.core.data.images import Pictured
from kiln.core.disk.files import atomic_file, file_sha256, fingerprint, read_bytes
from kiln.core.errors import InputError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_LIMIT_BYTES = 1 << 30


@dataclass(frozen=True)
class PicturedChat:
    """A held-out chat with its images, which only the chat endpoint takes."""

    request: dict[str, Any]
    prompt_tokens: int
    reply: str = ""
    reply_tokens: int = 0


@dataclass(frozen=True)
class ChatSample:
    """How a held-out chat lies in its sample's tokens. Those after the prompt are its logged reply."""

    system: int  # tokens before the first turn: the system prompt and the tools
    prompt: int  # tokens up to the end of the generation prompt
    whole_prompt: int  # the same before any were cut out
    request: dict[str, Any]  # as the chat endpoint takes it, without any images
    pictured: PicturedChat | None = None


@dataclass(frozen=True)
class Samples:
    tokens: list[list[int]]  # unpadded, in shuffled order
    asked: int
    used: int
    cut: int  # of those used, how many were longer than the token limit
    skipped: int  # empty rows, and drawn rows that were too short, refused by the chat template or excluded
    example: str  # the first sample, decoded with its special tokens
    row_digests: list[str] = field(default_factory=list)  # identify each sample's row, wherever it was cut
    chats: dict[int, ChatSample] = field(default_factory=dict)  # by sample; only of those drawn for the gate
    other_calls: int = 0  # of those skipped: records of a log in which no model writes text
    unread_columns: list[str] = field(default_factory=list)  # that held text. Their names are the user's, and private
    departures: list[str] = field(default_factory=list)  # where the tokens are not those that a server would make
    # By calibration sample with images: the text of its prompt, those as data URLs, and the prompt's tokens.
    pictures: dict[int, tuple[str, tuple[str, ...], int]] = field(default_factory=dict)
    image_files: dict[str, str] = field(default_factory=dict)  # path -> SHA-256, of those that were read

    @property
    def sequences(self) -> list[list[int]]:
        """The tokens, with their images."""
        return [Pictured(one, *self.pictures[at]) if at in self.pictures else one for at, one in enumerate(self.tokens)]

    @property
    def with_images(self) -> int:
        return len(self.pictures) + sum(bool(chat.pictured) for chat in self.chats.values())

    @property
    def is_stale(self) -> bool:
        """Whether an image's file has changed, which the hash of a source does not show."""
        return not all(
            Path(one).is_file() and file_sha256(Path(one)) == known for one, known in self.image_files.items()
        )

    def fingerprint(self) -> str:
        return fingerprint(self.tokens, [*self.pictures.items()]) if self.pictures else fingerprint(self.tokens)

    def warn(self, source: str) -> None:
        """Say what of the source is not in the samples."""
        if self.other_calls:
            log.info("%s: skipped %d record(s) of other calls, such as embeddings.", source, self.other_calls)
        if self.unread_columns:
            log.warning(
                "%s: %d column(s) with text were left out. To read one, add #column=NAME to the source.",
                source,
                len(self.unread_columns),
                extra={"quote": ", ".join(name[:40] for name in self.unread_columns)},
            )
        for departure in self.departures:
            log.warning("%s", departure)

    def save(self, path: Path) -> None:
        with atomic_file(path) as scratch:
            scratch.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        damaged = InputError(f"{path} is damaged, or is not a file of samples. Delete it and draw the samples again.")
        try:
            stored = json.loads(read_bytes(path, FILE_LIMIT_BYTES))
        except ValueError:
            raise damaged from None
        if not isinstance(stored, dict) or not isinstance(version := stored.pop("format_version", None), int):
            raise damaged
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}; this Kiln reads {FORMAT_VERSION}. Upgrade Kiln.")
        try:
            samples = TypeAdapter(cls).validate_python(stored)
        except ValidationError:
            raise damaged from None
        if samples.used != len(samples.tokens):
            raise damaged
        return samples
