"""Work cut into parts that other processes can do. Whoever runs them is passed in, so nothing here knows of Ray."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Part:
    """One share of a stage's work.

    `work` is pickled, and may be run twice. It gets a scratch folder, where a killed attempt's files remain.
    """

    name: str  # the same name means the same work, within one stage's inputs
    work: Callable[[Path], bytes]


# Yields each part's result in order, working only a little ahead. Closing it abandons the rest.
Spread = Callable[[Iterable[Part]], Generator[bytes, None, None]]
