"""The loads under which speed is measured: workloads, each at some concurrencies."""

from dataclasses import dataclass

from kiln.core.recipe import Benchmark

MIXED = "mixed"
LEAST_REQUESTS = 4
TASK_CONTEXT = 2048  # five examples, a problem and its answer


@dataclass(frozen=True)
class Load:
    workload: str
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    requests: int  # in one repeat


def needed_context(config: Benchmark) -> int:
    """The served limit, where the user states none."""
    for_tasks = TASK_CONTEXT if config.tasks or config.task_data else 0
    return max(config.long_tokens, config.max_tokens + 1, config.prompt_tokens + config.output_tokens, for_tasks)


def short_check(config: Benchmark) -> Benchmark:
    """Loads that only show that a server works with many requests at once."""
    lengths = {"prompt_tokens": min(config.prompt_tokens, 32), "output_tokens": min(config.output_tokens, 16)}
    return config.model_copy(update={"profile": "quick", "requests": config.concurrency, "repeats": 2, **lengths})


def case_tokens(config: Benchmark, served_limit: int) -> int:
    """The longest reply to a case. A server refuses a request whose prompt and reply might not fit."""
    return min(config.case_tokens, served_limit // 2)


def plan_loads(config: Benchmark, served_limit: int) -> list[Load]:
    prompt, output, top = config.prompt_tokens, config.output_tokens, config.concurrency
    workloads = {MIXED: (prompt, output)}
    levels = config.lower_concurrencies or ()
    if config.profile != "quick":
        workloads |= {"prefill": (2 * prompt, max(2, output // 16)), "decode": (max(1, prompt // 8), 2 * output)}
        levels = (1, max(1, top // 2)) if config.lower_concurrencies is None else levels
    loads = []
    for workload, (prompt, output) in workloads.items():
        output = min(output, served_limit // 2)
        for level in sorted({top, *levels}):
            # In proportion, so that each level takes about as long.
            requests = max(config.requests * level // top, min(config.requests, LEAST_REQUESTS))
            loads.append(Load(workload, level, min(prompt, served_limit - output), output, requests))
    return loads


def headline_load(config: Benchmark, served_limit: int) -> Load:
    """The mixed workload at the top concurrency."""
    loads = plan_loads(config, served_limit)
    return next(load for load in loads if (load.workload, load.concurrency) == (MIXED, config.concurrency))
