"""Plain text, in which a row is a line, a paragraph or the whole file."""

import logging

from kiln.core.data.formats.files import ROW_LIMIT_CHARACTERS, DataFile, Records
from kiln.core.errors import InputError

log = logging.getLogger(__name__)


def read_plain(file: DataFile, default_unit: str = "line") -> Records:
    if file.column:
        raise InputError(f"{file.name} is plain text, and has no column '{file.column}'. Leave the column out.")
    unit, start, size = file.text_unit or default_unit, 0, 0
    top = [line.strip() for line in file.preview()] if unit == "line" and not file.text_unit else []
    if "" in top and sum(55 <= len(line) <= 100 and line[-1].isalpha() for line in top) > max(len(top) / 3, 2):
        log.warning("%s looks like wrapped prose, but each line is a row. Add #rows=paragraph if it is.", file.name)
    gathered: list[str] = []
    for number, line in enumerate(file.lines(), 1):
        if gathered or not line.isspace():
            start, size = (start, size + len(line)) if gathered else (number, len(line))
            gathered.append(line.rstrip() + "\n")
            if size > ROW_LIMIT_CHARACTERS:
                raise file.too_long(start)
            if unit == "line" or (unit == "paragraph" and line.isspace()):
                yield file.line(start), "".join(gathered)
                gathered = []
    if gathered:
        yield file.line(start), "".join(gathered)
