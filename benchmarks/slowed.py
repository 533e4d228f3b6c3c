"""Run a command so that all it does takes FACTOR times as long, by pausing its processes many times a second.

python slowed.py FACTOR COMMAND...
"""

import signal
import sys
import time
from contextlib import suppress

import psutil

RUNNING_S = 0.04


def main(factor: float, command: list[str]) -> int:
    server = psutil.Popen(command)
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())
    members, listed_at = [server], 0.0
    while server.poll() is None:
        resumed_at = time.perf_counter()
        if resumed_at > listed_at + 2:
            with suppress(psutil.Error):
                members, listed_at = [server, *server.children(recursive=True)], resumed_at
        time.sleep(RUNNING_S)
        _send(members, signal.SIGSTOP)
        time.sleep((factor - 1) * (time.perf_counter() - resumed_at))
        _send(members, signal.SIGCONT)
    return server.returncode


def _send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
