"""CSV and TSV. The header is the first line that names a column with content, and it decides the delimiter."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice

from kiln.core.data.formats.files import ROW_LIMIT_CHARACTERS, DataFile, Records
from kiln.core.data.rows import holds_content, no_content_column
from kiln.core.errors import InputError

DELIMITERS = "\0,;\t|"  # the first is in no text: a single column may hold the others unquoted
HEADER_LINES = 50
HEADING = re.compile(r"(?!\d+$)[\w .:#()/-]{0,40}")
QUOTING = "Put double quotes around a cell that holds the delimiter, a line break or a quote, and double that quote."


def find_header(file: DataFile) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the names. If no line names content, those of the first line with the most cells."""
    lines = islice(((number, line) for number, line in enumerate(file.preview(), 1) if line.strip()), HEADER_LINES)
    readings = [(number, delimiter, _headings(line, delimiter)) for number, line in lines for delimiter in DELIMITERS]
    whole = [one for one in readings if len(one[2]) != 1 or one[2] == [file.column] or HEADING.fullmatch(one[2][0])]
    named = [one for one in whole if any(holds_content(name, file.column) for name in one[2])]
    for number, delimiter, names in named:
        is_alone, below = len([*filter(None, names)]) == 1, next((at for at, _, _ in readings if at > number), 0)
        others = [(at, cells) for at, mark, cells in named if cells != names and (mark == delimiter or is_alone)]
        # In the rows `1,text,Hello` and `2,text,Bye`, the word is data. A title may be a column's name too.
        is_data = number > readings[0][0] and (not all(map(HEADING.fullmatch, names)) or _recurs(names, others, file))
        if not is_data and not (is_alone and any(at == below and _is_tidy(cells) for at, cells in others)):
            return number, delimiter, names
    return max(readings, key=lambda one: len(one[2]) * _is_tidy(one[2]), default=(0, ",", []))


def _headings(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _recurs(names: list[str], others: list[tuple[int, list[str]]], file: DataFile) -> bool:
    return any(
        a == b and holds_content(a, file.column) for _, cells in others for a, b in zip(names, cells, strict=False)
    )


def _is_tidy(cells: list[str]) -> bool:
    return len(cells) > 1 and all(map(HEADING.fullmatch, cells))


def read_delimited(file: DataFile) -> Records:
    csv.field_size_limit(ROW_LIMIT_CHARACTERS)  # the module has no limit per reader
    start, delimiter, names = find_header(file)
    if names and not (file.any_columns or any(holds_content(name, file.column) for name in names)):
        deque(islice(file.pieces(), HEADER_LINES), 0)  # it may be no text at all
        advice = f" If the file has no header, add one. At most {HEADER_LINES - 1} lines may stand above it."
        raise no_content_column(names, file.column, advice).at(file.line(start))
    columns = {index: name for index, name in enumerate(names) if name}
    content = [name for name in names if name and (file.any_columns or holds_content(name, file.column))]
    if repeated := [name for name in content if names.count(name) > 1]:
        raise InputError(f"{file.line(start)}: two columns have one name. Rename one.", quote=repr(repeated[0]))
    is_tsv = delimiter == "\t" or (len(names) == 1 and ".tsv" in file.name.lower())
    for number, cells in _split(file, start, delimiter, len(names) - 1 if is_tsv else None):
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped in (names, ["```"]):  # joined files repeat the header; Markdown fences a table
            continue
        if any(stripped[len(names) :]) or len(cells) <= max(map(names.index, content), default=0):
            problem = f"{len(cells)} cell(s), but the header on line {start} has {len(names)}"
            file.lose(InputError(f"{file.line(number)}: {problem}. {QUOTING}"), records=1)
        else:
            yield file.line(number), {name: cells[index] for index, name in columns.items() if index < len(cells)}


def _split(file: DataFile, skip: int, delimiter: str, tabs: int | None) -> Iterator[tuple[int, list[str]]]:
    """Each row's line and cells. In a TSV whose lines have `tabs` tabs, a quote may be plain text."""
    lines, ahead, number = islice(file.lines(), skip, None), deque[str](), skip + 1
    taken: list[str] = []
    is_spaced = f"{delimiter} " in file.preview()[skip - 1] if skip else False

    def take() -> str:
        taken.append(ahead.popleft() if ahead else next(lines, ""))
        return taken[-1]

    while first := take():
        spaces = is_spaced or f'{delimiter} "' in first  # otherwise they are text, as before a completion
        try:
            cells = next(
                csv.reader(chain([first], iter(take, "")), delimiter=delimiter, skipinitialspace=spaces, strict=True)
            )
        except csv.Error:
            cells = None
        is_whole = [line.count("\t") == tabs and not line.isspace() and '""' not in line for line in taken]
        if (cells is None and taken[0].count("\t") == tabs) or (len(taken) > 1 and all(is_whole)):
            ahead.extendleft(reversed(taken[1:]))
            taken[:], cells = taken[:1], taken[0].removesuffix("\n").split("\t")
        if cells is None:
            cause = "a quote is never closed, or text follows a cell's closing quote"
            file.lose(InputError(f"{file.line(number)}: {cause}. {QUOTING}"), records=sum(map(bool, taken)))
        else:
            yield number, cells
        number += len(taken)
        taken.clear()
