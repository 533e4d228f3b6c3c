"""What the benchmark asks of the models that it compares."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from kiln.core.data.samples import PicturedChat
from kiln.core.evaluation.cases import Case, Mark
from kiln.core.evaluation.continuations import Continuation
from kiln.core.evaluation.generation import Grade, Reply
from kiln.core.evaluation.slowdown import SpeedRecord
from kiln.core.evaluation.suite import Answers, Suite
from kiln.core.evaluation.task_scores import Tasks, TaskScores
from kiln.core.evaluation.teacher_forcing import Decoded, decoded_on_path


class Participant(ABC):
    @abstractmethod
    def solve(self, tasks: Tasks) -> TaskScores | None:
        """None if it cannot be asked these."""

    def take(self, cases: Sequence[Case]) -> list[Mark] | None:
        """None if it cannot be asked these."""
        return None

    def has_room(self) -> bool:
        """Whether it could answer now, beside whatever else runs."""
        return True

    def stop(self) -> None:
        """Free its cards and memory. It may be asked again later."""
        return


class BenchmarkedModel(Participant):
    """A model under benchmark: a server that Kiln starts, one that is running, or results that were saved."""

    @abstractmethod
    def answer(self, suite: Suite) -> Answers: ...

    @abstractmethod
    def time(self) -> SpeedRecord: ...

    def write(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        """A reply to each prompt. Without a server they are empty."""
        return [[] for _ in prompts]

    def write_pictured(self, chats: list[PicturedChat], max_tokens: int) -> list[tuple[str, int]]:
        """The same for chats with images: each reply's text, and its number of tokens."""
        return [("", 0) for _ in chats]

    def follow(self, suite: Suite, paths: Sequence[Continuation], own: Answers) -> list[Decoded]:
        """Decode along the original's continuations. Without a server, that goes only as far as `own` stay on them."""
        return [decoded_on_path(*pair)[0] for pair in zip(paths, own.continuations, strict=True)]


class LiveModel(BenchmarkedModel):
    @abstractmethod
    def continue_under_load(self, suite: Suite) -> list[Continuation]:
        """The suite's continuations once more, with many in flight."""


class Reference(Participant):
    """The original on an engine that gives logprobs, which scores the tokens of a server that gives none."""

    label: str  # for the verdict's notes, so never an address

    @abstractmethod
    def grade(self, replies: Sequence[Reply]) -> list[Grade]: ...
