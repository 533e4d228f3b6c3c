"""Work on an accelerator runs in a child process, so that the card is free again when vLLM wants it."""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from kiln.core.accelerators import DeviceName
from kiln.core.isolation import run_isolated
from kiln.core.progress import Progress

Result = TypeVar("Result")


def run_for_device(
    device: DeviceName, work: Callable[..., Result], arguments: tuple[Any, ...], progress: Progress
) -> Result:
    if device == "cpu":
        return work(*arguments, progress=progress)
    # multiprocessing would share each tensor through a file descriptor, and a large MoE has more scales than those.
    return run_isolated(_unpack_and_run, work, pickle.dumps(arguments), progress=progress)


def _unpack_and_run(work: Callable[..., Result], arguments: bytes, progress: Progress) -> Result:
    return work(*pickle.loads(arguments), progress=progress)
