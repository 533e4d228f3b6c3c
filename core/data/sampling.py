"""Seeded uniform sampling in bounded memory.

The nth non-empty row gets the nth number from a seeded generator as its ticket, and the lowest tickets are drawn, in
order. So the file format plays no part, any prefix is a fair sample, and asking for more only adds to the end.
"""

import heapq
import logging
import random
from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kiln.core.data.chats import Chat, Row, RowError, clipped, identity
from kiln.core.data.images import Pictured, cut_sample, image_file
from kiln.core.data.rendering import MIN_CLIP_CHARACTERS, Renderer
from kiln.core.data.replies import common_length, cut_chat
from kiln.core.data.rows import Leftovers
from kiln.core.data.samples import ChatSample, Samples
from kiln.core.data.sources import Source
from kiln.core.disk.files import file_sha256, fingerprint
from kiln.core.errors import InputError
from kiln.core.progress import Progress, no_progress

log = logging.getLogger(__name__)

MIN_TOKENS = 2  # one to read and one to predict
MAX_TOTAL_TOKENS = 100_000_000
MAX_IMAGE_TOTAL = 800_000_000  # bytes, as data URLs
SPARE_ROWS = 64  # so that a few unusable rows do not cost a second pass
MAX_PASSES = 4
TOKENS_PAST_SHARED = 256  # advised beyond a start that all rows share
PREFIX_CHARACTERS = 8  # of a row's digest, by which `exclude_rows` names it


class NoRowsLeft(InputError):
    """Every row that could be used was excluded."""


class Candidate(NamedTuple):
    ticket: float
    place: str
    row: Row


@dataclass
class Lottery:
    """Yields the rows of a source by rising ticket, reading it again for more if the first pool runs out."""

    source: Source
    column: str | None
    seed: int
    pool_size: int
    clip_characters: int
    progress: Progress
    barred: frozenset[str] = frozenset()  # left out before the draw, so that their copies cannot fill a pool
    empty_rows: int = 0
    barred_rows: int = 0
    leftovers: Leftovers = field(default_factory=Leftovers)

    def __iter__(self) -> Iterator[Candidate]:
        last_ticket = -1.0
        for attempt in range(MAX_PASSES):
            size = self.pool_size << attempt
            pool = heapq.nsmallest(size, self._rows_after(last_ticket), key=lambda candidate: candidate.ticket)
            yield from pool
            if len(pool) < size:
                return
            last_ticket = pool[-1].ticket
        log.warning("%s: most of the rows drawn cannot be used, so the search stopped early.", self.source.name)

    def _rows_after(self, last_ticket: float) -> Iterator[Candidate]:
        next_ticket = random.Random(self.seed).random
        self.empty_rows = self.barred_rows = 0
        self.leftovers = Leftovers()
        for place, rows in self.source.rows(self.column, self.progress, self.leftovers):
            self.empty_rows += not rows
            for row in rows:
                ticket = next_ticket()
                if self.barred and row_digest(row)[:PREFIX_CHARACTERS] in self.barred:
                    self.barred_rows += 1
                elif ticket > last_ticket:
                    yield Candidate(ticket, place, clipped(row, self.clip_characters))


class Exclusion:
    """Recognises a row that was drawn before, and another row whose tokens add nothing to one that was."""

    def __init__(self, samples: Samples | None) -> None:
        self.digests = set(samples.row_digests if samples else [])
        self.sorted_tokens = sorted(samples.tokens if samples else [])

    def covers(self, tokens: list[int]) -> bool:
        position = bisect_left(self.sorted_tokens, tokens)
        following = self.sorted_tokens[position : position + 1]
        return any(other[: len(tokens)] == tokens for other in following)


def draw_samples(
    source: Source,
    tokenizer: Any,
    *,
    count: int,
    max_tokens: int,
    seed: int = 42,
    column: str | None = None,
    exclude: Samples | None = None,
    exclude_rows: Collection[str] = (),
    held_out_budget: int | None = None,
    progress: Progress = no_progress,
) -> Samples:
    """Up to `count` samples of 2 to `max_tokens` tokens, none of which repeats one in `exclude`.

    Nor does any come from a row whose digest begins with one of `exclude_rows`. With `held_out_budget` they are the
    gate's: up to that many are drawn, and each chat is cut as a prompt and a reply.
    """
    wanted, count = count, max(count, held_out_budget or 0)
    check_total(count, max_tokens)
    chat_renderer = Renderer(tokenizer) if held_out_budget and tokenizer.chat_template else None
    renderer, exclusion = Renderer(tokenizer, max_tokens), Exclusion(exclude)
    pool_size = count + count // 4 + len(exclusion.sorted_tokens) + SPARE_ROWS
    lottery = Lottery(source, column, seed, pool_size, renderer.clip_characters, progress, frozenset(exclude_rows))

    drawn: list[list[int]] = []
    digests: list[str] = []
    chats: dict[int, ChatSample] = {}
    unusable: list[InputError] = []
    shared: list[int] = []  # the start of every row drawn, also beyond the limit
    image_files: dict[str, str] = {}
    cut = repeats = image_bytes = 0
    for _, place, row in lottery:
        try:
            if chat_renderer and isinstance(row, Chat):
                whole, chat = cut_chat(chat_renderer, row, max_tokens, renderer.clip_characters)
            else:
                whole, chat = renderer.tokens(row), None
            if len(whole) < MIN_TOKENS:
                raise RowError(f"it has fewer than {MIN_TOKENS} tokens")
        except RowError as reason:
            unusable.append(reason.at(place))
            continue
        tokens, digest = whole if chat else cut_sample(whole, max_tokens), row_digest(row)
        has_images = isinstance(tokens, Pictured) or bool(chat and chat.pictured)  # whose tokens are all alike
        if digest in exclusion.digests or (not has_images and exclusion.covers(tokens)):
            repeats += 1
            continue
        shared = shared[: common_length(shared, whole)] if drawn else whole
        chats |= {len(drawn): chat} if chat else {}
        if has_images and isinstance(row, Chat):
            files = [*filter(None, (image_file(address, row.folder) for address in row.images))]
            image_files |= {str(path): file_sha256(path) for path in files}
            image_bytes += sum(map(len, row.images)) + sum(path.stat().st_size * 4 // 3 for path in files)
            if image_bytes > MAX_IMAGE_TOTAL:
                raise InputError(
                    f"The images of {len(drawn) + 1:,} samples of {source.name} take over "
                    f"{MAX_IMAGE_TOTAL // 10**6} MB. Ask for fewer samples, or shrink the images."
                )
        drawn.append(tokens)
        digests.append(digest)
        cut += chat.whole_prompt > chat.prompt if chat else len(whole) > len(tokens)
        progress(len(drawn), count, "samples")
        if len(drawn) == count:
            break

    quote = unusable[0].quote if unusable else None
    if not drawn:
        repeats += lottery.barred_rows
        raise (NoRowsLeft if repeats else InputError)(_why_none(lottery, unusable, repeats, max_tokens), quote=quote)
    if len(drawn) > 1 and not image_bytes and all(tokens == drawn[0] for tokens in drawn):
        raise InputError(_why_alike(source, len(drawn), len(set(digests)), len(shared)))
    if unusable:
        log.warning(
            "Skipped %d of the rows drawn. The first is %s.", len(unusable), unusable[0], extra={"quote": quote}
        )
    if len(drawn) < wanted:
        log.warning("%s gives %d of the %d samples asked for.", source.name, len(drawn), wanted)
    return Samples(
        tokens=[*map(list, drawn)],
        asked=max(wanted, len(drawn)),
        used=len(drawn),
        cut=cut,
        skipped=lottery.empty_rows + len(unusable) + repeats,
        example=tokenizer.decode(drawn[0]),
        row_digests=digests,
        chats=chats,
        other_calls=lottery.leftovers.other_calls,
        unread_columns=sorted(lottery.leftovers.columns),
        pictures={at: (one.text, one.images, one.prompt) for at, one in enumerate(drawn) if isinstance(one, Pictured)},
        image_files=image_files,
        departures=sorted(renderer.departures | (chat_renderer or renderer).departures),
    )


def row_digest(row: Row) -> str:
    """Hash a row, alike wherever it is cut."""
    return fingerprint(ascii(identity(clipped(row, MIN_CLIP_CHARACTERS))))


def check_total(count: int, max_tokens: int) -> None:
    if count < 1 or max_tokens < MIN_TOKENS:
        raise InputError(
            f"Cannot draw {count} samples of {max_tokens} tokens. Ask for at least 1 sample of {MIN_TOKENS} tokens."
        )
    if count * max_tokens > MAX_TOTAL_TOKENS:
        raise InputError(
            f"{count:,} samples of {max_tokens:,} tokens pass the limit of {MAX_TOTAL_TOKENS:,} tokens. Ask for fewer."
        )


def _why_alike(source: Source, samples: int, rows: int, shared_tokens: int) -> str:
    if rows == 1:
        return (
            f"All {samples} samples of {source.name} are copies of one row. Give varied data, or add #column=NAME to "
            "the source if another column holds it."
        )
    return (
        f"All {samples} samples of {source.name} are the same, because their rows share the first {shared_tokens:,} "
        f"tokens. Set data.max_tokens and benchmark.max_tokens to {shared_tokens + TOKENS_PAST_SHARED:,} or more "
        "(--max-tokens in `kiln calibrate`)."
    )


def _why_none(lottery: Lottery, unusable: list[InputError], repeats: int, max_tokens: int) -> str:
    source, others = lottery.source, lottery.leftovers.other_calls
    if repeats:
        return (
            f"{source.name} has no rows left: within {max_tokens} tokens, each repeats a sample that is already in "
            "use. Give separate evaluation data, draw fewer calibration samples, or allow more tokens."
        )
    if unusable:
        return f"No row of {source.name} can be used. The first is {unusable[0]}. Correct the rows, or give other data."
    if others:
        return f"{source.name} holds only {others:,} other calls, such as embeddings. Give a log of chats."
    return f"{source.name} has no rows with any text. Check that it is the right data."
