import time
from contextlib import suppress

import psutil


def survivors(processes, timeout_s=30):
    """Those that still run after a wait. A zombie does not: a container may have nobody to reap it."""

    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + timeout_s
    while (left := list(filter(runs, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return left
