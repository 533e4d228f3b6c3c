"""The manual's pages, and the examples in them."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_HEADING = re.compile(r"^#+ (.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    heading: str  # of the section that it is in
    language: str
    code: str


def blocks(page):
    text = page.read_text()
    return [
        Block(_HEADING.findall(_FENCE.sub("", text[: found.start()]))[-1], found[1], found[2])
        for found in _FENCE.finditer(text)
    ]


def prose(page):
    return _FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in _HEADING.findall(prose(page))}
