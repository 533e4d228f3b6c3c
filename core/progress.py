"""How long-running functions say where they are, without knowing who listens."""

from collections.abc import Callable

Progress = Callable[[int, int, str], None]  # done, total, what is being counted


def no_progress(done: int, total: int, unit: str) -> None:
    """The default listener."""
