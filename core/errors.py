"""Errors that are shown to the user as one message, without a traceback. Each names the cause and the remedy."""


class KilnError(Exception):
    """A stage could not do its work.

    The message is recorded in MLflow and Prefect, so it holds none of the user's text. That goes in `quote`, which
    only the terminal shows. A log line does the same with `extra={"quote": ...}`.
    """

    exit_status = 1

    def __init__(self, message: str, *, quote: str | None = None) -> None:
        super().__init__(message)
        self.quote = quote


class WriteError(KilnError):
    """A file could not be written, most often for lack of room. What was finished is worth keeping."""


class UnsoundBundle(KilnError):
    """A bundle's files are missing, changed or wrong. `problems` has a sentence for each."""

    problems: tuple[str, ...] = ()


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. Unlike Ctrl-C it says nothing against the work, so what can be resumed is kept."""


class InputError(KilnError):
    """A flag, recipe, model or file that the user gave cannot be used."""

    exit_status = 2


def is_interruption(error: BaseException | None) -> bool:
    """Whether this is Ctrl-C, or what a library raises in its place when it is stopped half-way."""
    if error is None or isinstance(error, KilnError | OSError):  # those are worth telling, whenever they happen
        return False
    return isinstance(error, KeyboardInterrupt) or is_interruption(error.__context__)


def for_terminal(message: str, quote: str | None) -> str:
    """A message with its private text below it. Control characters are shown, and not obeyed."""
    text = f"{message}\n  > {quote}" if quote else message
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
