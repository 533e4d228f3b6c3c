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
