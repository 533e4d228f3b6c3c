"""What the stages of one run share. It needs neither Prefect nor MLflow; `tracked_run` adds both."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Concatenate, ParamSpec, Self, TypeVar

from kiln.core.disk.cache import Entry, cache_entry
from kiln.core.disk.home import Home
from kiln.core.models.pinned import Model
from kiln.core.parts import Spread
from kiln.tasks.runtime.listener import LISTENER, StageRecord
from kiln.tasks.runtime.recorder import Recorder

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
AnyRun = TypeVar("AnyRun", bound="Run")


@dataclass
class Run:
    home: Home
    tracker: Recorder
    resources: ExitStack  # closed when the run ends, however it ends
    stages: dict[str, StageRecord] = field(default_factory=dict)
    cached: bool = False  # set by a stage that reused all its work

    def entry(self, kind: str, key: str) -> Entry:
        return cache_entry(self.home.cache, kind, key)

    def progress(self, done: float, total: int, unit: str) -> None:
        LISTENER.get().progress(done, total, unit)

    def execute(self, name: str, work: Callable[[], Result]) -> Result:
        """Do a stage's work, and record its time and whether it was reused."""
        listener, record, self.cached = LISTENER.get(), None, False
        listener.stage_started(name)
        start = time.perf_counter()
        try:
            result = work()
            record = self.stages[name] = StageRecord(round(time.perf_counter() - start, 3), self.cached)
        finally:
            listener.stage_ended(name, record)
        self.tracker.metrics({f"seconds/{name}": record.seconds})
        self.tracker.tags({f"kiln.cached.{name}": record.cached})
        return result

    @contextmanager
    def child(self, name: str) -> Iterator[Self]:
        """A run within this one, with a record and resources of its own."""
        with ExitStack() as resources:
            yield replace(self, resources=resources, stages={})

    def spread(self, workers: int, model: Model, key: str, device: str = "cpu") -> Spread:
        """What hands a stage's parts to other processes. `key` covers all that the parts depend on."""
        raise NotImplementedError("only a tracked run has workers")

    def release_workers(self) -> None:
        """Call after the last stage that spreads, so that idle workers do not sit beside the benchmark."""


def stage(
    name: str,
) -> Callable[[Callable[Concatenate[AnyRun, Arguments], Result]], Callable[Concatenate[AnyRun, Arguments], Result]]:
    """Make a function a stage of the run that is its first argument."""

    def decorate(
        function: Callable[Concatenate[AnyRun, Arguments], Result],
    ) -> Callable[Concatenate[AnyRun, Arguments], Result]:
        @wraps(function)
        def call(run: AnyRun, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            return run.execute(name, partial(function, run, *args, **kwargs))

        return call

    return decorate
