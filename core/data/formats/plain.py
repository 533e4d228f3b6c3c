"""Plain text, in which a row is a line, a paragraph or the whole file."""

import logging
from itertools import chain, islice

from kiln.core.data.formats.files import ROW_LIMIT_CHARACTERS, DataFile, Records
from kiln.core.errors import InputError

log = logging.getLogger(__name__)

WRAPPED_WIDTHS = range(55, 101)


def read_plain(file: DataFile, default_unit: str = "line") -> Records:
    if file.column:
        raise InputError(f"{file.name} is plain text, and has no column '{file.column}'. Leave the column out.")
    unit = file.text_unit or default_unit
    lines = file.lines()
    top = list(islice(lines, 200))
    if file.text_unit is None and unit == "line" and _looks_wrapped(top):
        log.warning("%s looks like wrapped prose, but each line is a row. Add #rows=paragraph if it is.", file.name)

    gathered: list[str] = []
    start = size = 0
    for number, line in enumerate(chain(top, lines), 1):
        blank = line.isspace()
        if not gathered:
            if blank:
                continue
            start, size = number, 0
        gathered.append(line.rstrip() + "\n")
        if (size := size + len(line)) > ROW_LIMIT_CHARACTERS:
            raise InputError(
                f"{file.line(start)}: this {unit} is longer than {ROW_LIMIT_CHARACTERS:,} characters. "
                "Add #rows=line to the source."
            )
        if unit == "line" or (unit == "paragraph" and blank):
            yield file.line(start), "".join(gathered)
            gathered = []
    if gathered:
        yield file.line(start), "".join(gathered)


def read_markdown(file: DataFile) -> Records:
    return read_plain(file, default_unit="file")


def _looks_wrapped(lines: list[str]) -> bool:
    """Whether many lines stop in mid-sentence, at an editor's margin."""
    filled = [line.rstrip() for line in lines if not line.isspace()]
    broken = sum(len(line) in WRAPPED_WIDTHS and line[-1].isalpha() for line in filled)
    return len(filled) < len(lines) and broken > max(len(filled) / 3, 2)
