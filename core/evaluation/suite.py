"""The questions of quality that every server is asked, a server's answers, and how two servers' answers compare."""

from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from kiln.core.data.samples import PicturedChat
from kiln.core.disk.files import fingerprint
from kiln.core.evaluation.by_length import Band, compare_by_length
from kiln.core.evaluation.chat_api import ChatAnswer, ChatRequest, ask_chat
from kiln.core.evaluation.client import ALL_LOGPROBS, Completions
from kiln.core.evaluation.continuations import Continuation, Greedy, compare_continuations, continue_greedily
from kiln.core.evaluation.pictured import score_pictured
from kiln.core.evaluation.quality import (
    NEGLIGIBLE_KL,
    Quality,
    Scores,
    compare,
    divergences,
    perplexity_ratio,
    score,
    scoring_options,
)
from kiln.core.numerics.intervals import Interval, positive_interval
from kiln.core.progress import Progress, no_progress


@dataclass(frozen=True)
class Suite:
    samples: list[list[int]]
    long_samples: list[list[int]]  # they count by length and in decoding, but not in the means over samples
    prompts: list[list[int]]
    continuation_tokens: int
    top: int
    starts: tuple[int, ...] = ()  # each sample's first token that counts: of its reply, and past what an earlier shares
    chats: tuple[ChatRequest, ...] = ()  # for the chat endpoint
    pictured: tuple[PicturedChat, ...] = ()

    @property
    def context(self) -> int:
        """The tokens that a server must take to answer it all."""
        return max(max(map(len, self.samples)) + 1, max(map(len, self.prompts)) + self.continuation_tokens)

    def fingerprint(self) -> str:
        """Without the fields that are unset, so that the answers which an earlier Kiln kept are still found."""
        return fingerprint(TypeAdapter(Suite).dump_python(self, mode="json", exclude_defaults=True))


@dataclass(frozen=True)
class Answers:
    scores: Scores | None  # None from a server without logprobs
    long_scores: Scores | None
    continuations: list[Continuation]
    has_broken_logprobs: bool = False  # it lacks some because it failed, and not because it offers none
    chats: tuple[ChatAnswer, ...] = ()
    pictured: Scores | None = None

    @property
    def logprobs(self) -> dict[str, bool]:
        """Whether the server gave logprobs, for prompts and for decoding."""
        return {"prompts": self.scores is not None, "decoding": any(one.likeliest for one in self.continuations)}

    @property
    def lacks_logprobs(self) -> bool:
        return not all(self.logprobs.values())


@dataclass(frozen=True)
class Comparison:
    quality: Quality | None
    bands: list[Band]
    greedy: Greedy | None
    simulated_decoding_kl: Interval | None = None  # in its place: of texts that went through the FP8 cache

    @property
    def decoding_kl(self) -> Interval | None:
        return self.greedy.kl if self.greedy else self.simulated_decoding_kl


@dataclass(frozen=True)
class AgainstChampion:
    perplexity_ratio: Interval
    kl_ratio: Interval | None  # None if the champion was made from another original
    decoding_kl_ratio: Interval | None = None  # the same over decoded tokens, which read the KV cache


def ask(server: Completions, suite: Suite, progress: Progress = no_progress) -> Answers:
    scores = long_scores = None
    if scoring_options(server, suite.top):
        scores = score(server, suite.samples, progress, suite.top, suite.starts)
        long_scores = score(server, suite.long_samples, progress, suite.top) if suite.long_samples else None
    continuations = continue_greedily(server, suite.prompts, suite.continuation_tokens, suite.top, progress)
    chats = tuple(ask_chat(server, request, suite.continuation_tokens) for request in suite.chats)
    pictured = score_pictured(server, suite.pictured, suite.top, progress)
    answers = Answers(scores, long_scores, continuations, chats=chats, pictured=pictured)
    return replace(answers, has_broken_logprobs=answers.lacks_logprobs and bool(server.broken & ALL_LOGPROBS))


def ask_under_load(
    server: Completions, suite: Suite, concurrency: int, progress: Progress = no_progress
) -> list[Continuation]:
    """At least two are in flight, whatever load speed is measured under."""
    return continue_greedily(server, suite.prompts, suite.continuation_tokens, suite.top, progress, max(concurrency, 2))


def compare_answers(original: Answers, candidate: Answers, top: int) -> Comparison:
    greedy = compare_continuations(original.continuations, candidate.continuations, top)
    if not (original.scores and candidate.scores):
        return Comparison(None, [], greedy)
    pairs = [(original.scores, candidate.scores)]
    if original.long_scores and candidate.long_scores:
        pairs.append((original.long_scores, candidate.long_scores))
    return Comparison(compare(original.scores, candidate.scores), compare_by_length(pairs), greedy)


def compare_pictured(original: Answers, candidate: Answers) -> Comparison | None:
    ours, theirs = candidate.pictured, original.pictured
    return Comparison(compare(theirs, ours), [], None) if ours and theirs and ours.lengths == theirs.lengths else None


def compare_with_champion(
    original: Answers | None, candidate: Answers, champion: Answers, decoding_kl_ratio: Interval | None = None
) -> AgainstChampion | None:
    """Ratios of the candidate to the champion, or None without logprobs. `original` is what both were made from."""
    if not (candidate.scores and champion.scores):
        return None
    ratio = kl_ratio(original.scores, candidate.scores, champion.scores) if original and original.scores else None
    return AgainstChampion(perplexity_ratio(champion.scores, candidate.scores), ratio, decoding_kl_ratio)


def kl_ratio(original: Scores, candidate: Scores, champion: Scores) -> Interval:
    ours, theirs = (divergences(original, other) + NEGLIGIBLE_KL for other in (candidate, champion))
    return positive_interval(original.by_sample(ours), original.by_sample(theirs))
