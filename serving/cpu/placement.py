"""Which cores a rank computes on, and which are left to HTTP, the tokenizer and the sockets. Does not import vLLM."""

import multiprocessing
import os
from contextlib import suppress
from dataclasses import dataclass

import psutil

from kiln.kernels import cores

# From here on, giving up one core costs less than having a compute thread interrupted for every streamed token.
CORES_TO_SPARE_ONE = 8


@dataclass(frozen=True)
class Placement:
    threads: int
    compute: tuple[int, ...] = ()  # a CPU for each thread, the caller's first; none if nothing is bound
    others: tuple[int, ...] = ()  # for every other thread of the server

    def __str__(self) -> str:
        return f"{self.threads} threads, " + (f"bound to CPUs {list(self.compute)}" if self.compute else "not bound")


def plan_placement(rank: int, ranks: int, may_bind: bool) -> Placement:
    cpus, budget = cores.allowed_cpus(), cores.thread_budget()
    spare = budget >= CORES_TO_SPARE_ONE and not os.environ.get(cores.THREADS_VARIABLE)
    threads = max(1, (budget - spare) // ranks)
    # Under a quota the CPUs are shared with strangers, who would all bind to the same first few.
    if not may_bind or budget != len(cpus) or ranks > budget or not hasattr(os, "sched_setaffinity"):
        return Placement(threads)
    # With no core to spare, the others go where a worker sleeps between steps, and not where Python prepares the next.
    others = cpus[ranks * threads :] or [cpu for index, cpu in enumerate(cpus) if index % threads] or cpus
    return Placement(threads, tuple(cpus[rank * threads : (rank + 1) * threads]), tuple(others))


def bind_threads(placement: Placement, workers: list[int]) -> None:
    """Bind the threads of this process and of its parent, the front end. Call from the thread that runs the steps."""
    if not placement.compute:
        return
    parent = multiprocessing.parent_process()
    for process in (os.getpid(), *([parent.pid] if parent else [])):
        with suppress(psutil.Error):
            for thread in psutil.Process(process).threads():
                _bind(thread.id, placement.others)
    for thread_id, cpu in zip((0, *workers), placement.compute, strict=False):
        _bind(thread_id, (cpu,))


def _bind(thread_id: int, cpus: tuple[int, ...]) -> None:
    with suppress(OSError):  # the thread has ended, or a sandbox forbids it; only speed is at stake
        os.sched_setaffinity(thread_id, cpus)
