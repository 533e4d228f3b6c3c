"""A table of text, for the terminal, a report or a page in Prefect."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[str]
    rows: list[list[str]]

    def markdown(self) -> str:
        head, *rows = (f"| {' | '.join(map(as_text, row))} |" for row in (self.columns, *self.rows))
        return "\n".join([head, "|---" * len(self.columns) + "|", *rows])

    def by_column(self) -> dict[str, list[str]]:
        return {name: [row[index] for row in self.rows] for index, name in enumerate(self.columns)}


def as_text(text: str) -> str:
    """Shown in Markdown as it stands."""
    return re.sub(r"[\\`*\[\]<>|~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
