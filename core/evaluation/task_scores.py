"""Tasks through lm-eval, scored problem by problem so that two servers can be compared in pairs."""

import json
import logging
import os
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import yaml

from kiln.core.disk.files import fingerprint
from kiln.core.errors import InputError, KilnError
from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.patience import LONGEST_S, STALL_S
from kiln.core.evaluation.task_data import MAX_PROBLEMS, Problem, read_problems
from kiln.core.host.isolation import run_isolated
from kiln.core.numerics.intervals import Interval, mean_interval, share_interval
from kiln.core.recipe import Benchmark

TaskScores = dict[str, list[float]]  # `task/metric/filter` -> each problem's score, from 0 to 1


@dataclass(frozen=True)
class Tasks:
    names: tuple[str, ...]
    shots: int
    limit: int | None
    problems: list[Problem] | None  # None: from the hub
    examples: list[Problem] | None

    def fingerprint(self) -> str:
        return fingerprint(self.names, self.shots, self.limit, self.problems, self.examples)


@dataclass(frozen=True)
class TaskFigure:
    name: str
    problems: int
    original: float
    candidate: float
    drop: Interval


def plan_tasks(config: Benchmark) -> Tasks | None:
    names = config.tasks or (("gsm8k",) if config.task_data else ())
    if not names:
        return None
    if find_spec("lm_eval") is None:
        raise InputError('Tasks need lm-eval. Install Kiln with its extra: pip install "gaudi-kiln[tasks]".')
    if config.task_data and len(names) > 1:
        raise InputError("A local file holds the problems of one task. Name one task, or leave out the file.")
    if config.task_examples and not config.task_data:
        raise InputError("A file of few-shot examples needs a local file of problems too. Give both, or neither.")
    problems, examples = (read_problems(name) if name else None for name in (config.task_data, config.task_examples))
    rows, spare = (examples, 0) if examples else (problems, 1)  # no problem is its own example
    if rows and len(rows) < config.task_shots + spare:
        raise InputError(f"{len(rows)} rows cannot give {config.task_shots} examples. Add rows, or lower task_shots.")
    return Tasks(names, config.task_shots, config.task_limit, problems, examples)


def check_can_pass(tasks: Tasks, max_drop: float) -> None:
    """Refuse a limit on problems under which not even a perfect copy could show that it keeps `max_drop`."""
    if not tasks.limit or share_interval(0, tasks.limit).high <= max_drop:
        return
    fewest = min(run_isolated(_count_tasks, tasks.names)) if not tasks.problems else 1
    if share_interval(0, tasks.limit * fewest).high > max_drop:
        needed = next((n for n in range(1, MAX_PROBLEMS) if share_interval(0, n * fewest).high <= max_drop), None)
        cure = f"Raise --task-limit to {needed} or more, or raise" if needed else "Raise"
        raise InputError(
            f"With task_limit {tasks.limit}, not even a perfect copy could show a drop of at most {max_drop:g}. "
            f"{cure} gate.max_task_drop."
        )


def score_tasks(
    server: Completions, tasks: Tasks, tokenizer: Path | None, served_limit: int, concurrency: int
) -> TaskScores:
    """Run lm-eval on the server, in a child process: it seeds every generator and takes over logging."""
    is_watched, is_alive = bool(server.patience.signs_of_work()), server.patience.watch()

    def check_server() -> None:
        if is_watched and not is_alive():
            raise KilnError(f"The server did no work on the tasks for {STALL_S} s. See its log.")

    model = {
        "model": server.model,
        "base_url": f"{server.url}/v1/completions",
        "header": {"Content-Type": "application/json", **server.headers},  # or it would send OPENAI_API_KEY
        "tokenizer": tokenizer and str(tokenizer),
        "tokenizer_backend": "huggingface" if tokenizer else None,
        "tokenized_requests": bool(tokenizer) and server.takes_tokens,
        "add_bos_token": True,  # for those tokenizers that add one
        "max_length": served_limit,
        "num_concurrent": concurrency,
        "max_retries": 1,  # attempts: a failed request fails the benchmark
        "timeout": LONGEST_S if is_watched else STALL_S,
    }
    refusal = None
    if server.optional(**(scoring := {"echo": True, "logprobs": 1})) != scoring:
        why = server.why_withheld or f"{server.model} gives none."
        refusal = f"A task needs the logprobs of its prompts. Choose tasks that generate, such as gsm8k. {why}"
    return run_isolated(
        _evaluate, tasks, model, server.optional(repetition_penalty=1.0), refusal, meanwhile=check_server
    )


def compare_tasks(original: TaskScores, candidate: TaskScores) -> list[TaskFigure]:
    figures = []
    for name in sorted(original.keys() & candidate.keys()):
        before, after = np.array(original[name]), np.array(candidate[name])
        drop = mean_interval(before - after, np.ones(len(before))).within(-1, 1)
        # A few problems that all agree show no spread, and prove little.
        least = share_interval(0, len(before)).high
        drop = Interval(drop.value, min(drop.low, drop.value - least), max(drop.high, drop.value + least))
        figures.append(TaskFigure(name, len(before), float(before.mean()), float(after.mean()), drop))
    return figures


def _evaluate(tasks: Tasks, model: dict[str, Any], generation: dict[str, float], refusal: str | None) -> TaskScores:
    logging.disable()
    with tempfile.TemporaryDirectory() as scratch, Path(os.devnull).open("w") as nowhere:
        if tasks.problems:
            os.environ |= {"HF_DATASETS_CACHE": scratch, "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        os.dup2(nowhere.fileno(), 2)  # lm-eval runs git, which complains outside a repository
        with redirect_stdout(nowhere), redirect_stderr(nowhere):
            from lm_eval import simple_evaluate

            manager = _task_manager(tasks.names)
            specs = [_local_task(tasks, manager, Path(scratch))] if tasks.problems else list(tasks.names)
            try:
                results = simple_evaluate(
                    _task_client(model, refusal),
                    tasks=specs,
                    num_fewshot=tasks.shots,
                    limit=tasks.limit,
                    gen_kwargs=generation or None,
                    task_manager=manager,
                    bootstrap_iters=0,
                )
            except InputError:
                raise
            except Exception as error:  # from the hub, the task's templates, or the server
                advice = "Check the file's columns." if tasks.problems else "Without the hub, give a local file."
                raise KilnError(
                    f"lm-eval failed with {type(error).__name__}. {advice}", quote=str(error)[:300]
                ) from None
    return _by_problem(results["samples"], results["higher_is_better"], results.get("group_subtasks") or {})


def _task_client(model: dict[str, Any], refusal: str | None) -> Any:
    """lm-eval's client. With a `refusal`, it raises that in place of sending a request for a loglikelihood."""
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    def refuse(*_: object) -> NoReturn:
        raise InputError(str(refusal))

    client = LocalCompletionsAPI(**model)
    if refusal:
        client.loglikelihood = client.loglikelihood_rolling = refuse
    return client


def _task_manager(names: tuple[str, ...]) -> Any:
    """An index that has these tasks. Indexing all is slow, so folders of their names are tried first."""
    from lm_eval import tasks

    folders = [folder for name in names if (folder := Path(tasks.__file__).with_name(name)).is_dir()]
    manager = tasks.TaskManager(include_path=folders, include_defaults=False)
    if not set(names) <= set(manager.all_subtasks):
        manager = tasks.TaskManager()
    if unknown := sorted(set(names) - set(manager.all_tasks)):
        raise InputError(f"lm-eval has no task {unknown[0]}. `lm_eval ls tasks` lists them.")
    return manager


def _count_tasks(names: tuple[str, ...]) -> list[int]:
    """How many tasks each name stands for. lm-eval's limit holds for each of them."""
    logging.disable()
    index = _task_manager(names).task_index

    def count(member: Any) -> int:
        if isinstance(member, list):
            return sum(map(count, member))
        if isinstance(member, dict):
            return count(member["task"])
        entry = index.get(member)
        if entry and entry.kind.name == "TAG":
            return len(entry.tags)
        return count(entry.cfg["task"]) if entry and entry.kind.name == "GROUP" else 1

    return [count(name) for name in names]


def _local_task(tasks: Tasks, manager: Any, scratch: Path) -> str:
    """Write a task file with the named task's prompts and scoring, on local rows."""
    if (name := tasks.names[0]) not in manager.all_subtasks:
        raise InputError(f"{name} is a group of tasks, and a local file holds the problems of one. Name that one.")
    splits = {"test": tasks.problems} | ({"train": tasks.examples} if tasks.examples else {})
    for split, rows in splits.items():
        (scratch / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows or ()))
    examples = "train" if tasks.examples else "test"
    config = {
        "include": str(manager.task_index[name].yaml_path),
        "task": name,
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {split: str(scratch / f"{split}.jsonl") for split in splits}},
        "test_split": "test",
        "validation_split": None,
        "training_split": examples,
        "fewshot_split": examples,
    }
    (path := scratch / "task.yaml").write_text(yaml.safe_dump(config))
    return str(path)


def _by_problem(
    samples: dict[str, list[dict[str, Any]]], rising: dict[str, dict[str, bool]], members: dict[str, list[str]]
) -> TaskScores:
    """A group's problems are pooled under its name: each of MMLU's 57 tasks alone has too few to show anything."""
    scores: TaskScores = {}
    groups = {member: group for group, some in members.items() for member in some if member != group}
    for task, rows in sorted(samples.items()):
        named = task
        while named in groups:
            named = groups[named]
        for row in sorted(rows, key=lambda row: row["doc_id"]):
            for metric in row["metrics"]:
                if rising[task].get(metric) and isinstance(row[metric], int | float | np.number):
                    name = f"{named}/{metric}" if row["filter"] == "none" else f"{named}/{metric}/{row['filter']}"
                    scores.setdefault(name, []).append(float(row[metric]))
    scores = {name: values for name, values in scores.items() if 0 <= min(values) <= max(values) <= 1}
    if not scores:
        raise InputError("These tasks give no score from 0 to 1 for each problem. Choose others, such as gsm8k.")
    return scores
