"""Ctrl-C, SIGTERM and SIGHUP as exceptions in the main thread, wherever they find it."""

from __future__ import annotations

import _thread
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from kiln.core.errors import Terminated

AGAIN_AFTER_S = 0.05


def raise_on_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, _terminate)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, _terminate)
    if not isinstance(sys.unraisablehook, _Resender):
        sys.unraisablehook = _Resender(sys.unraisablehook)


def _terminate(*_: object) -> None:
    raise Terminated


@dataclass(frozen=True)
class _Resender:
    """Python drops what is raised in a finalizer or a weak reference's callback. The run would go on, and promote."""

    report: Callable[[sys.UnraisableHookArgs], object]

    def __call__(self, dropped: sys.UnraisableHookArgs) -> None:
        if number := _signal_behind(dropped.exc_value):
            _thread.start_new_thread(_send_later, (number,))  # `threading` takes locks, which this thread may hold
        else:
            self.report(dropped)


def _signal_behind(error: BaseException | None) -> int | None:
    if isinstance(error, KeyboardInterrupt):
        return signal.SIGTERM if isinstance(error, Terminated) else signal.SIGINT
    # While a flow runs, SIGTERM's handler is Prefect's, whose exception names the signal.
    return None if isinstance(error, Exception) else getattr(error, "signal", None)


def _send_later(number: int) -> None:
    time.sleep(AGAIN_AFTER_S)  # at once, it would be raised in the hook and dropped again
    signal.pthread_kill(threading.main_thread().ident or 0, number)
