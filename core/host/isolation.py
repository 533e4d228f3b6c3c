"""Run a function in a process of its own. A card stays held until the process that touched it ends."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any, TypeVar

from kiln.core.errors import KilnError
from kiln.core.progress import Progress

Result = TypeVar("Result")
MEANWHILE_S = 30


def run_for_device(device: str, work: Callable[..., Result], arguments: tuple[Any, ...], progress: Progress) -> Result:
    """Call a function: for an accelerator in a child process, so that the card is free again afterwards."""
    if device == "cpu":
        return work(*arguments, progress=progress)
    # multiprocessing would share each tensor through a file descriptor, and a large MoE has more scales than those.
    return run_isolated(_unpack_and_run, work, pickle.dumps(arguments), progress=progress)


def _unpack_and_run(work: Callable[..., Result], arguments: bytes, progress: Progress) -> Result:
    return work(*pickle.loads(arguments), progress=progress)


def run_isolated(
    function: Callable[..., Result],
    *args: Any,
    progress: Progress | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> Result:
    """Call `function(*args)` in a child, passing `progress` on if one is given. `meanwhile` may raise to end it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(theirs, function, args, progress is not None))
    # Or the child would import the caller's script, and one without a `__main__` guard would start all over.
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        child.start()
    finally:
        sys.modules["__main__"] = script
    theirs.close()
    try:
        while True:
            while meanwhile and not ours.poll(MEANWHILE_S):
                meanwhile()
            kind, payload = ours.recv()
            if kind == "result":
                child.join(30)  # lets the driver release the device in good order
                return payload
            if kind == "error":
                raise payload
            if progress:
                progress(*payload)
    except (EOFError, ConnectionError):
        child.join()
        raise KilnError(
            f"The process running {function.__name__} ended with status {child.exitcode}. "
            "Status -9 usually means that memory ran out."
        ) from None
    finally:
        child.kill()
        child.join()
        ours.close()


def _serve(pipe: Connection, function: Callable[..., Any], args: tuple[Any, ...], with_progress: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    die_with_parent()
    options = {"progress": lambda *state: pipe.send(("progress", state))} if with_progress else {}
    try:
        pipe.send(("result", function(*args, **options)))
    except KilnError as error:
        pipe.send(("error", error))
    except Exception:
        pipe.send(("error", RuntimeError(traceback.format_exc())))


def die_with_parent() -> None:
    """End this process when its parent ends. It must have been started by multiprocessing."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
