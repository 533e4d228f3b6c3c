"""A server of `kiln up`, started again if it dies: schedules, and the run under way, must outlive it."""

import logging
import math
import time
from collections.abc import Callable
from typing import Self

from kiln.core.errors import KilnError
from kiln.serving.process.server import Server

log = logging.getLogger(__name__)

STEADY_S = 120  # one that dies again sooner has a cause that will not pass


class KeptServer:
    def __init__(self, start: Callable[[], Server]) -> None:
        self._start, self.server, self._restarted_at = start, start(), -math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.server.stop()

    def keep_alive(self) -> None:
        try:
            self.server.check_alive()
        except KilnError as error:
            if time.monotonic() - self._restarted_at < STEADY_S:
                raise
            log.warning("%s Starting it again.", error)
            self.server.stop()
            if self.server.log:
                self.server.log.replace(self.server.log.with_suffix(".died.log"))
            self.server, self._restarted_at = self._start(), time.monotonic()
