"""Make suites from held-out samples: a first one, and larger ones for as long as the verdict is not clear."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from kiln.core.data.images import LEAST_REPLY_TOKENS
from kiln.core.data.replies import common_length, keep_ends
from kiln.core.data.samples import PicturedChat, Samples
from kiln.core.evaluation.chat_api import choose_requests
from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.pictured import with_replies
from kiln.core.evaluation.quality import scoring_options
from kiln.core.evaluation.suite import Suite
from kiln.core.progress import Progress, no_progress
from kiln.core.recipe import Benchmark

# Prompts and the most tokens of a reply -> the replies.
Writer = Callable[[list[list[int]], int], list[list[int]]]
PicturedWriter = Callable[[list[PicturedChat], int], list[tuple[str, int]]]
SPARE_TOKENS = 16  # a reply may take more when it is sent back as text


@dataclass(frozen=True)
class Questions:
    samples: Samples
    config: Benchmark
    served_limit: int

    @property
    def sizes(self) -> list[int]:
        """The rows at each look. They double, up to the budget or the end of the data."""
        most = min(self.samples.used, self.config.budget)
        doublings = math.ceil(math.log2(max(most / self.config.samples, 1)))
        return [min(self.config.samples << look, most) for look in range(doublings + 1)]

    def suite(self, look: int, write: Writer, write_pictured: PicturedWriter | None = None) -> Suite:
        config, limit, chats = self.config, self.served_limit, self.samples.chats
        size = self.sizes[min(look, len(self.sizes) - 1)]
        growth = max(size / config.samples, 1)
        new_tokens, reply_tokens = (min(n, limit // 2) for n in (config.continuation_tokens, config.reply_tokens))
        room = limit - new_tokens

        prompts, texts, firsts = [], [], []
        for index, tokens in enumerate(self.samples.tokens[:size]):
            if chat := chats.get(index):
                most = min(room, limit - 1 - reply_tokens)
                prompts.append(keep_ends(tokens[: chat.prompt], min(chat.system, most * 3 // 4), most))
                tokens = prompts[-1] + tokens[chat.prompt :]
            else:  # three quarters in, a text has not ended
                prompts.append(tokens[: min(max(1, len(tokens) * 3 // 4), room)])
            texts.append(tokens[: limit - 1])  # scoring generates one token
            firsts.append(len(prompts[-1]) if chat else 1)
        if unanswered := [index for index in range(size) if index in chats and firsts[index] == len(texts[index])]:
            for index, reply in zip(unanswered, write([texts[at] for at in unanswered], reply_tokens), strict=True):
                texts[index], firsts[index] = texts[index] + reply, firsts[index] if reply else 1

        starts = map(max, firsts, _shared_lengths(texts))
        counted = [(text, start) for text, start in zip(texts, starts, strict=True) if start < len(text)]
        long_samples = self._long_texts(round(config.long_samples * growth), room)
        different = [*map(list, dict.fromkeys(map(tuple, prompts)))][: round(config.continuations * growth)]
        return Suite(
            [text for text, _ in counted],
            long_samples,
            different + long_samples,
            new_tokens,
            config.top_logprobs,
            tuple(start for _, start in counted),
            choose_requests(chats.values(), room),
            self._pictured(size, write_pictured) if write_pictured else (),
        )

    def _pictured(self, size: int, write: PicturedWriter) -> tuple[PicturedChat, ...]:
        """The first chats with images, from all the rows drawn. A reply that is too long is written anew."""
        chats = [chat.pictured for chat in self.samples.chats.values() if chat.pictured]
        reply_tokens = min(self.config.reply_tokens, LEAST_REPLY_TOKENS - SPARE_TOKENS)
        fitting = [
            chat
            if chat.prompt_tokens + chat.reply_tokens + SPARE_TOKENS <= self.served_limit
            else replace(chat, reply="")
            for chat in chats
            if chat.prompt_tokens + reply_tokens + SPARE_TOKENS <= self.served_limit
        ][:size]
        unanswered = [chat for chat in fitting if not chat.reply]
        return tuple(with_replies(fitting, write(unanswered, reply_tokens) if unanswered else []))

    def _long_texts(self, count: int, length: int) -> list[list[int]]:
        """Join rows. A model copies what it has seen, and FP8 then costs nothing, so no text is used twice.

        If there is too little, there are fewer texts, or one that is shorter.
        """
        rows, chats = self.samples.tokens, self.samples.chats
        order = range(len(rows))[::-1]  # the last are the least likely to be scored by themselves too
        text: list[int] = []
        for index, shared in zip(order, _shared_lengths(rows[::-1]), strict=True):
            # System prompts are much alike, even where a name or a date makes their first tokens differ.
            text += rows[index][max(shared, chats[index].system if text and index in chats else 0) :]
        count = min(count, max(len(text) // length, 1))
        return [text[number * length : (number + 1) * length] for number in range(count)]


def write_replies(
    server: Completions, prompts: Sequence[list[int]], max_tokens: int, progress: Progress = no_progress
) -> list[list[int]]:
    """Sample from the model's own distribution. Replies are empty from a server that could not score them."""
    if not scoring_options(server, 1):
        return [[] for _ in prompts]
    options = {"temperature": 1, "top_p": 1} | server.optional(top_k=-1, min_p=0, return_token_ids=True)
    replies: list[list[int]] = []
    for seed, prompt in enumerate(prompts):
        progress(seed, len(prompts), "replies written")
        replies.append(server.complete(prompt, max_tokens=max_tokens, seed=seed, **options).get("token_ids") or [])
    return replies


def _shared_lengths(texts: Sequence[list[int]]) -> Iterator[int]:
    """For each text, the longest start that an earlier one has too."""
    earlier: list[list[int]] = []  # sorted, so that the likest are its neighbours
    for text in texts:
        at = bisect_left(earlier, text)
        yield max((common_length(text, other) for other in earlier[max(at - 1, 0) : at + 1]), default=0)
        earlier.insert(at, text)
