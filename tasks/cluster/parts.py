"""Spread a stage's parts over Ray, each as a Prefect task run."""

import logging
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import wait
from contextlib import ExitStack
from contextvars import copy_context
from functools import partial
from typing import Any

from prefect.context import TaskRunContext

from kiln.core.checkpoint.digests import hash_files
from kiln.core.disk.home import open_home
from kiln.core.errors import InputError, KilnError
from kiln.core.models.pinned import Model
from kiln.core.parts import Part, Spread
from kiln.tasks.cluster.address import check_ray
from kiln.tasks.cluster.connection import live_nodes, ray_runner
from kiln.tasks.cluster.worker import Assignment, code_fingerprint, do_part

log = logging.getLogger(__name__)

RETRIES = 3  # of a part whose worker died. An error of Kiln's own is a result, and is not tried again.
CARD_RESOURCES = {"hpu": "HPU", "cuda": "GPU"}


class _Connection:
    """This process's one cluster. It stays joined between stages, since a new worker takes seconds to import."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self._runner: Any = None

    def runner(self) -> Any:
        if self._runner is None:
            self._runner = self._held.enter_context(ray_runner())
        return self._runner

    def close(self) -> None:
        self._runner = None
        self._held.close()


_CONNECTION = _Connection()


def over_ray(workers: int, model: Model, key: str, device: str = "cpu") -> Spread:
    """Hand parts to Ray. Ray is joined only when there is a part to do. `key` covers all that the parts depend on."""
    check_ray(workers)
    return partial(_spread, workers, model, key, device)


def leave_ray() -> None:
    _CONNECTION.close()


def _spread(workers: int, model: Model, key: str, device: str, parts: Iterable[Part]) -> Generator[bytes, None, None]:
    if not (waiting := deque(parts)):
        return
    runner = _CONNECTION.runner()
    import ray  # only now: it reads its settings on import

    nodes = [node["Resources"] for node in live_nodes()]
    options = claim(nodes, workers, device)
    paths = {name: model.checkpoint.folder / name for name in ("config.json", *model.checkpoint.tensors.files)}
    digests, _ = hash_files(paths, open_home().cache / "digests")
    assignment = Assignment(
        key, code_fingerprint(), model.checkpoint.folder.absolute(), digests, device, options["num_cpus"]
    )
    log.info("%d part(s) go to %d workers on %d Ray node(s).", len(waiting), workers, len(nodes))
    running: deque[tuple[Part, Any]] = deque()
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                part = waiting.popleft()
                running.append((part, copy_context().run(_submit, runner, assignment, part, options)))
            result = _result(*running[0])
            running.popleft()
            yield result
    finally:
        for _, future in running:
            ray.cancel(future.wrapped_future)


def claim(nodes: list[dict[str, float]], workers: int, device: str) -> dict[str, Any]:
    """What one part asks Ray for: as many cores as let all workers run at once, on any of the nodes."""
    card = CARD_RESOURCES.get(device)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU") and (not card or node.get(card))]
    if not cores:
        advice = "Add one, or set measure.device to cpu." if card else "Add one."
        raise InputError(f"No node of the Ray cluster offers {f'CPUs and a {card}' if card else 'CPUs'}. {advice}")
    fitting = [share for share in range(1, min(cores) + 1) if sum(count // share for count in cores) >= workers]
    options: dict[str, Any] = {"num_cpus": max(fitting, default=1), "max_retries": RETRIES}
    if card:
        options |= {"num_gpus": 1} if card == "GPU" else {"resources": {card: 1}}
    return options


def _submit(runner: Any, assignment: Assignment, part: Part, options: dict[str, Any]) -> Any:
    from prefect_ray.context import remote_options

    # Prefect would pickle the stage's arguments, every sample and scale, with each part.
    TaskRunContext.__var__.set(None)  # type: ignore[arg-type]
    with remote_options(**options):
        named = do_part.with_options(task_run_name=part.name)
        return runner.submit(named, {"work": partial(assignment.carry_out, part)})


def _result(part: Part, future: Any) -> bytes:
    from ray.exceptions import RayError, RayTaskError

    wait([future.wrapped_future.future()])  # in Python, where a cancellation can interrupt it
    try:
        return future.result()
    except RayTaskError as error:
        raise KilnError(
            f"A Ray worker could not begin {part.name}: {type(error.cause).__name__}: {str(error.cause)[-300:]}. "
            "Every node needs the same Kiln, and must reach Prefect."
        ) from None
    except RayError as error:
        raise KilnError(
            f"Ray gave up on {part.name} ({type(error).__name__}). Workers that keep dying usually lack memory: "
            "lower workers, and run again. Finished parts are kept."
        ) from None
