"""A run's progress on standard error: a live line on a terminal, and now and then a plain one in a file."""

import logging
import sys
import time
from contextlib import redirect_stdout
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from kiln.core.errors import for_terminal
from kiln.core.progress import Pace
from kiln.core.table import Table
from kiln.tasks.runtime.listener import LISTENER, Listener, StageRecord

PLAIN_INTERVAL_S = 10
NAME_WIDTH = 11


def plain_log() -> None:
    """For commands without stages: Kiln's log, on standard error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("kiln").setLevel(logging.INFO)


def print_table(table: Table) -> None:
    """Nothing, if it has no rows."""
    if not table.rows:
        return
    widths = [max(map(len, column)) for column in zip(table.columns, *table.rows, strict=True)]
    print(f"\n{table.title}")
    for row in (table.columns, *table.rows):
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


class Terminal(Listener, logging.Handler):
    """While it is entered, it hears the stages and Kiln's log."""

    def __init__(self) -> None:
        logging.Handler.__init__(self)
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[detail]}", markup=False),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._stage, self._pace = "kiln", Pace()
        self._task = self._bar.add_task(self._stage, total=None, detail="")
        self._last_line_at = time.monotonic()

    def __enter__(self) -> Self:
        self._token = LISTENER.set(self)
        self._stdout = redirect_stdout(sys.stderr)  # it is for the result alone
        self._stdout.__enter__()
        logger = logging.getLogger("kiln")
        logger.addHandler(self)
        logger.propagate = False
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        logging.getLogger("kiln").removeHandler(self)
        LISTENER.reset(self._token)
        self._stdout.__exit__(None, None, None)

    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        text = for_terminal(record.getMessage(), getattr(record, "quote", None))
        self._print(Text(f"  {'Warning: ' if warns else ''}{text}", "yellow" if warns else "dim"))

    def stage_started(self, name: str) -> None:
        self._stage, self._pace = name, Pace()
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(name.ljust(NAME_WIDTH), total=None, detail="")

    def progress(self, done: float, total: int, unit: str) -> None:
        detail = self._pace.describe(done, total, unit)
        self._bar.tasks[-1].total = total or None  # update() cannot go back to an unknown total
        self._bar.update(self._task, completed=min(done, total - 0.001) if total else 0, detail=detail)
        if not self._console.is_terminal and time.monotonic() - self._last_line_at > (PLAIN_INTERVAL_S if total else 0):
            self._print(Text(f"  {self._stage}: {detail}"))

    def stage_ended(self, name: str, record: StageRecord | None) -> None:
        self._bar.update(self._task, visible=False)
        if record is None:
            self._print(Text.assemble(("x ", "red"), f"{name:<{NAME_WIDTH}} stopped"))
        else:
            timing = f"{name:<{NAME_WIDTH}} {record.seconds:6.1f} s"
            self._print(Text.assemble(("+ ", "green"), timing, ("  reused" if record.cached else "", "dim")))

    def _print(self, line: Text) -> None:
        self._console.print(line)
        self._last_line_at = time.monotonic()
