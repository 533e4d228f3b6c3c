"""Keep secrets and users' text out of errors and log lines, all of which Prefect and MLflow record."""

import copy
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prefect.exceptions import FailedRun
from prefect.logging.handlers import APILogHandler

from kiln.core.errors import InputError, KilnError, for_terminal, is_interruption
from kiln.core.privacy import operator_allows_text
from kiln.core.secrets import without_secrets
from kiln.tasks.runtime.permissions import is_from_a_deployment

PREFECTS_LOGGERS = ("prefect.flow_runs", "prefect.task_runs", "prefect.engine")


@contextmanager
def recordable_errors() -> Iterator[None]:
    """Replace an error by one that is safe to record. It has no cause, since Prefect prints the whole chain."""
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
        safe = _recordable(error)
        safe.__cause__ = safe.__context__ = None
        raise safe.with_traceback(error.__traceback__) from None


def _recordable(error: Exception) -> Exception:
    if isinstance(error, KilnError):
        error.args = (without_secrets(str(error)),)
        return error
    if isinstance(error, TimeoutError) and not error.args[1:]:  # Prefect's own, which decides the run's state
        return error
    if isinstance(error, OSError) and error.errno and without_secrets(str(error)) == str(error):
        return error  # the system's words, and a file's name
    # A library's message may quote whatever it was working on.
    frame, words = traceback.extract_tb(error.__traceback__)[-1], without_secrets(str(error)).strip()[:2000]
    place = f"{'/'.join(Path(frame.filename).parts[-2:])}, line {frame.lineno}"
    summary = f"Kiln did not expect a {type(error).__name__} from {place}."
    if operator_allows_text():
        return KilnError(f"{summary} {words}")
    if is_from_a_deployment():  # no command is there to show the quote
        print(for_terminal(summary, words), file=sys.stderr)
    return KilnError(f"{summary} Its message may hold private text, so only the terminal shows it.", quote=words)


@contextmanager
def logs_sent_to_prefect() -> Iterator[None]:
    logger, handler = logging.getLogger("kiln"), _MaskingHandler()
    level = logger.level
    for name in PREFECTS_LOGGERS:  # they stay: Prefect logs a flow's error after this block has ended
        logging.getLogger(name).addFilter(_without_traceback)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _without_traceback(record: logging.LogRecord) -> bool:
    """Bad input and a refusal are told in one line."""
    if record.exc_info and isinstance(error := record.exc_info[1], InputError | FailedRun):
        record.msg, record.args, record.exc_info = str(error), (), None
    return True


class _MaskingHandler(APILogHandler):
    def emit(self, record: logging.LogRecord) -> None:
        masked = copy.copy(record)
        masked.msg, masked.args, masked.exc_info, masked.exc_text = without_secrets(record.getMessage()), (), None, None
        super().emit(masked)
