"""Make a function a stage: a Prefect task whose time, and whether it reused earlier work, go to MLflow."""

import time
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from prefect import task
from prefect.cache_policies import NO_CACHE
from prefect.utilities.annotations import opaque

from kiln.tasks.runtime.listener import LISTENER, StageRecord
from kiln.tasks.runtime.live_progress import LiveProgress
from kiln.tasks.runtime.recordable import recordable_errors
from kiln.tasks.runtime.run import current_run

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def stage(name: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """The task runs in the calling thread: one that is submitted cannot be interrupted by a cancellation."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)
        @wraps(function)
        @recordable_errors()
        def tracked(*args: Any, **kwargs: Any) -> Result:
            run, listener, record = current_run(), LISTENER.get(), None
            run.cached, run.bar = False, LiveProgress(name)
            listener.stage_started(name)
            start = time.perf_counter()
            try:
                result = function(*args, **kwargs)
                record = run.stages[name] = StageRecord(round(time.perf_counter() - start, 3), run.cached)
                run.bar.finish()
            finally:
                run.bar = None
                listener.stage_ended(name, record)
            run.tracker.metrics({f"seconds/{name}": record.seconds})
            run.tracker.tags({f"kiln.cached.{name}": record.cached})
            return result

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Result:
            # Prefect would otherwise walk through every token and tensor, looking for futures.
            return tracked(*map(opaque, args), **{key: opaque(value) for key, value in kwargs.items()})

        return call

    return decorate
