"""What a whole source holds, found in one pass and bounded memory: how many different rows, and how long a one."""

import heapq
import json
import string
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from kiln.core.data.chats import Prompt, Row, RowError
from kiln.core.data.images import LEAST_REPLY_TOKENS, Pictured
from kiln.core.data.rendering import Renderer
from kiln.core.data.sampling import row_digest
from kiln.core.data.sources import LocalSource, Source
from kiln.core.errors import InputError

FINALISTS = 32  # by each of two measures of length
BYTES_PER_TOKEN = 8  # twice that of prose, so a row of so many for each token of the limit should end the search
IMAGE_BYTES = 256  # so that a row with images ranks among the long ones
TURN_MARKS = b"<|><|>"  # a template spends several tokens on each turn
WORD_BYTES = (string.ascii_letters + " ").encode()
GUESSED_ROWS, GUESSED_BYTES = 1024, 64_000_000  # a guess reads no more rows, and no larger source
WEIGHED_BYTES_PER_TOKEN = 4.8
TEMPLATE_TOKENS = 512  # more than a template adds to a chat


@dataclass(frozen=True)
class RowSizes:
    """A guess at a source, made without a tokenizer. `rows` and `most_tokens` are upper bounds."""

    tokens: list[int]  # of each of its first rows
    rows: int
    most_tokens: int
    are_requests: bool = False  # chats or logged prompts, and not plain text


def guess_row_sizes(source: Source, column: str | None) -> RowSizes | None:
    """None if that would take long, or fails: drawing the samples says why."""
    try:
        if (
            not isinstance(source, LocalSource)
            or sum(one.stat().st_size for one in source.paths.values()) > GUESSED_BYTES
        ):
            return None
        sizes, requests = [], 0
        for row in islice(_rows(source, column), GUESSED_ROWS):
            sizes.append((len(content := _content(row)), _weighed(content)))
            requests += not isinstance(row, str)
    except (InputError, OSError):
        return None
    tokens = [int(weighed / WEIGHED_BYTES_PER_TOKEN) + 1 for _, weighed in sizes]
    if len(sizes) == GUESSED_ROWS:
        return RowSizes(tokens, sys.maxsize, sys.maxsize, 2 * requests > len(sizes))
    return RowSizes(tokens, len(sizes), max(sizes)[0] + TEMPLATE_TOKENS, 2 * requests > len(sizes)) if sizes else None


def count_distinct_rows(source: Source, column: str | None, most: int) -> int:
    """Count the different rows that are not empty. Reading stops at `most`."""
    seen: set[str] = set()
    for row in _rows(source, column):
        if len(seen) < most:
            seen.add(row_digest(row))
        if len(seen) >= most:
            break
    return len(seen)


def longest_row_tokens(source: Source, tokenizer: Any, column: str | None, most: int) -> int:
    """The longest row's length.

    At most `most`, and 0 if no row can be used. Only the rows that look longest are tokenized.
    """
    renderer, longest = Renderer(tokenizer, most), 0
    rankings: tuple[list[tuple[int, int, Row]], ...] = [], []
    for number, row in enumerate(_rows(source, column)):
        content = _content(row)
        if len(content) > most * BYTES_PER_TOKEN:
            longest = max(longest, _length(renderer, row))
            if longest >= most:
                return most
            continue
        sizes = len(content), _weighed(content)
        for ranking, size in zip(rankings, sizes, strict=True):
            if len(ranking) < FINALISTS:
                heapq.heappush(ranking, (size, number, row))
            elif size > ranking[0][0]:
                heapq.heapreplace(ranking, (size, number, row))
    finalists = {number: row for ranking in rankings for _, number, row in ranking}
    return min(most, max([longest, *(_length(renderer, row) for row in finalists.values())]))


def _weighed(content: bytes) -> int:
    """Digits, punctuation and other scripts take up to a token for each byte, and words a quarter of that."""
    return len(content) + 3 * len(content.translate(None, WORD_BYTES))


def _rows(source: Source, column: str | None) -> Iterator[Row]:
    return (row for _, rows in source.rows(column) for row in rows)


def _content(row: Row) -> bytes:
    if isinstance(row, str):
        return row.encode(errors="replace")
    if isinstance(row, Prompt):
        return row.given.encode(errors="replace") if isinstance(row.given, str) else TURN_MARKS[:1] * len(row.given)
    texts = [message["content"] for message in row.messages]
    attached = [row.tools, row.template_options, *(message.get("tool_calls") for message in row.messages)]
    texts += [json.dumps(value, ensure_ascii=False, default=str) for value in attached if value]
    texts += ["#" * IMAGE_BYTES] * len(row.images)
    return b"".join(text.encode(errors="replace") + TURN_MARKS for text in texts)


def _length(renderer: Renderer, row: Row) -> int:
    try:
        prompt, _ = renderer.prompt_and_reply(row)
        return len(prompt) + (LEAST_REPLY_TOKENS if isinstance(prompt, Pictured) else 0)  # it cannot be cut for one
    except RowError:  # a server would refuse it too
        return 0
