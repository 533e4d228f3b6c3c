"""A server's output as it arrives: passed on without secrets, watched for progress, and searched for causes."""

import os
import re
import threading
import time
from collections import deque
from contextlib import suppress
from typing import IO

from kiln.core.secrets import without_secrets

TAIL_LINES = 2000
LOG_TAIL_BYTES = 1 << 18  # of those lines, which are searched for a cause
LONGEST_LINE = 1 << 16
_EXCEPTION_LINE = re.compile(r"\b\w*(?:Error|Exception|error): .+")
# Intel's runtime fails without a Python exception.
_DRIVER_LINE = re.compile(r"(?:synStatus[= ]\d+|FATAL ERROR|Segmentation fault|Allocation failed).*")
# vLLM's outer process ends with these, after a worker has logged the real cause. The last two are harmless.
_NOT_A_CAUSE = ("See root cause above", "See stack trace", "initialization failed", "torchcodec", "triton_kernels")
_CLOCK = re.compile(r"(?:(?:\d{4}-)?\d\d-\d\d[ T])?\d+:\d\d(?::\d\d)?(?:[.,]\d+)?")
# Logged over and over by a process that waits for another, however that one fares.
_WAITING = re.compile(r"Waiting for |No available shared memory broadcast block|GET /health")
_WARM_UP = re.compile(r"Warmup finished in ([\d.]+) sec|init engine \(.*\) took ([\d.]+) s")


class ServerLog:
    def __init__(self, pipe: IO[bytes], copy: IO[bytes]) -> None:
        """Copy `pipe` to `copy` in a thread, and close both when the last writer has ended."""
        self.progressed_at = time.monotonic()
        self.last_step = ""
        self.warm_up_s: float | None = None  # as the engine states it
        self.unwarmed = 0  # shapes that vllm-gaudi compiled in the middle of a request
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)
        self._recent_steps: deque[str] = deque(maxlen=64)
        self._reader = threading.Thread(target=self._follow, args=(pipe, copy), daemon=True)
        self._reader.start()

    def wait_for_end(self, timeout_s: float) -> None:
        self._reader.join(timeout_s)

    def cause(self) -> str | None:
        """The last error that explains anything."""
        tail = "\n".join(self._tail.copy())[-LOG_TAIL_BYTES:]
        lines = [line for line in tail.split("\n") if not any(text in line for text in _NOT_A_CAUSE)]
        for pattern in (_EXCEPTION_LINE, _DRIVER_LINE):
            if found := [match[0] for line in lines if (match := pattern.search(line))]:
                return found[-1][:400].strip()
        return None

    def _follow(self, pipe: IO[bytes], copy: IO[bytes]) -> None:
        rest = b""
        with pipe, copy:
            while chunk := os.read(pipe.fileno(), LONGEST_LINE):
                rest += chunk  # whole lines, or a password could be cut in two; progress bars end in \r
                end = len(rest) if len(rest) > LOG_TAIL_BYTES else max(rest.rfind(b"\n"), rest.rfind(b"\r")) + 1
                self._pass_on(rest[:end], copy)
                rest = rest[end:]
            self._pass_on(rest, copy)

    def _pass_on(self, output: bytes, copy: IO[bytes]) -> None:
        text = without_secrets(output.decode(errors="replace"))
        with suppress(OSError):  # a full disk must not leave the server blocked on its output
            copy.write(text.encode())
        for line in filter(None, re.split(r"[\r\n]", text)):
            self._read(line[-LONGEST_LINE:])

    def _read(self, line: str) -> None:
        self._tail.append(line)
        self.unwarmed += "was not warmed-up" in line
        if self.warm_up_s is None and (match := _WARM_UP.search(line)):
            self.warm_up_s = float(match[1] or match[2])
        step = _CLOCK.sub("", line)
        if step.strip() and step not in self._recent_steps and not _WAITING.search(line):
            self._recent_steps.append(step)
            self.progressed_at, self.last_step = time.monotonic(), line.strip()[:200]


def may_quote_text(line: bytes, has_parser: bool) -> bool:
    """vLLM quotes a chat that its template or processor refuses, and a reply that a parser cannot read.

    Each line of a record names its source file.
    """
    sources = rb"hf|context|\w*process(or|ing)" + rb"|\w*parser\w*|utils" * has_parser
    return bool(re.search(rb"(WARNING|ERROR) [^[]*\[([\w./]*/)?(%b)\.py:\d+\]" % sources, line))
