"""The options that may follow a source: `Salesforce/wikitext#config=wikitext-2-raw-v1,split=test`."""

from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from pathlib import Path

from kiln.core.errors import InputError

CHOICES = {"rows": ("line", "paragraph", "file"), "dates": ("dmy", "mdy")}


@dataclass(frozen=True)
class Options:
    column: str | None = None
    rows: str | None = None  # what one row of a plain text file is
    files: str | None = None  # a pattern for paths within the folder or dataset
    config: str | None = None
    split: str | None = None
    dates: str | None = None  # how traffic writes 03/04/2026

    def selects(self, relative_path: str) -> bool:
        return self.files is None or fnmatchcase(relative_path, self.files)


def split_options(source: str) -> tuple[str, Options]:
    location, mark, text = source.rpartition("#")
    if not mark or "=" not in text:
        return source, Options()
    known = [field.name for field in fields(Options)]
    values: dict[str, str] = {}
    for pair in text.split(","):
        key, _, value = (part.strip() for part in pair.partition("="))
        if key not in known or key in values or not value:
            raise InputError(
                f"{source}: '{pair}' is not an option, or is repeated. "
                f"Write #NAME=VALUE,NAME=VALUE with these names: {', '.join(known)}."
            )
        if key in CHOICES and value not in CHOICES[key]:
            raise InputError(f"{source}: {key}={value} is unknown. Use one of: {', '.join(CHOICES[key])}.")
        values[key] = value
    return location, Options(**values)


def absolute_source(source: str) -> str:
    """Make a source's path absolute, so that it is found from any working folder."""
    location = split_options(source)[0]
    path = Path(location).expanduser()
    return str(path.absolute()) + source.removeprefix(location) if path.exists() else source


def choose_split(repository: str, splits: dict[str, list[str]], wanted: str | None) -> list[str]:
    name = wanted or (next(iter(splits)) if len(splits) == 1 else "train")
    if name not in splits:
        raise InputError(
            f"The dataset {repository} has no split named {name}. Add #split=NAME with one of: {', '.join(splits)}."
        )
    return splits[name]
