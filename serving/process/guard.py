"""Run a command, and end it with all its descendants once standard input closes.

The pipe closes however Kiln ends, even by SIGKILL, so a server cannot outlive it and keep a card. This file runs
as a script, with the standard library alone: `python guard.py GRACE_SECONDS COMMAND...`.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

POLL_S = 0.05
SET_PARENT_DEATH_SIGNAL, SET_CHILD_SUBREAPER = 1, 36  # prctl options


def _has_ended(pid: int) -> bool:
    """Whether the child has ended. It stays unreaped, so that its id, which names the group, cannot be reused."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found


def _end_orphans() -> None:
    """Kill descendants that left the group. Each becomes this process's child when its own parent ends."""
    while orphans := _children():
        for pid in orphans:
            os.kill(pid, signal.SIGKILL)
        for pid in orphans:
            os.waitpid(pid, 0)


def main(grace_s: float, command: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: signals.append(number))
    prctl = ctypes.CDLL(None).prctl
    prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=lambda: prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0),  # if the guard itself is killed
        )
    except OSError as error:
        print(f"Error: cannot start {command[0]}: {error.strerror}", file=sys.stderr)
        return 127
    while not (signals or _has_ended(child.pid) or select.select([sys.stdin], [], [], POLL_S)[0]):
        pass

    os.kill(child.pid, signal.SIGTERM)  # the leader alone, which stops its workers in order
    deadline = time.monotonic() + grace_s
    while not _has_ended(child.pid) and time.monotonic() < deadline:
        time.sleep(POLL_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    _end_orphans()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
