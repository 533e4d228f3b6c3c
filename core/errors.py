"""Errors that are shown to the user as one message, without a traceback. Each names the cause and the cure."""


class KilnError(Exception):
    """A stage could not do its work."""

    exit_status = 1


class WriteError(KilnError):
    """A file could not be written, most often for lack of room. What was finished is worth keeping."""


class Terminated(KeyboardInterrupt):
    """SIGTERM or SIGHUP. Unlike Ctrl-C it says nothing against the work, so what can be resumed is kept."""


class InputError(KilnError):
    """A flag, recipe, model or file that the user gave cannot be used."""

    exit_status = 2


def is_interruption(error: BaseException | None) -> bool:
    """Also what a library raises in its place, when it was stopped half-way and trips over its own state."""
    if error is None or isinstance(error, KilnError | OSError):  # those are worth telling, whenever they happen
        return False
    return isinstance(error, KeyboardInterrupt) or is_interruption(error.__context__)
