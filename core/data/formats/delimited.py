"""CSV and TSV. The header is the first line that names a column we can read, and it decides the delimiter."""

import csv
import re
from collections import Counter
from itertools import chain, islice
from typing import NamedTuple

from kiln.core.data.formats.files import ROW_LIMIT_CHARACTERS, DataFile, Records
from kiln.core.data.rows import holds_content, no_content_column
from kiln.core.errors import InputError

DELIMITERS = ",;\t|"
NO_DELIMITER = "\0"  # never in decoded text; a single column may hold any of the others unquoted
CODE_FENCE = "```"  # around a table that was pasted from Markdown
HEADER_SEARCH_LINES = 50
LONGEST_HEADER = 65_536
HEADER_CELL = re.compile(r"[\w .:#()-]{0,40}")


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read_delimited(file: DataFile) -> Records:
    lines = file.lines()
    top = list(islice(lines, HEADER_SEARCH_LINES))
    if not any(map(str.strip, top)):
        if any(map(str.strip, lines)):
            raise InputError(
                f"{file.name} has no header in its first {HEADER_SEARCH_LINES} lines. Remove the blank ones."
            )
        return
    header = _find_header(top, file)
    needed = {index: name for index, name in enumerate(header.names) if file.needs(name)}
    if repeated := [name for name, count in Counter(needed.values()).items() if count > 1]:
        raise InputError(f"{file.line(header.line)}: two columns have one name. Rename one.", quote=repr(repeated[0]))
    width = max(index for index, name in enumerate(header.names) if name) + 1
    fenced = any(line.startswith(CODE_FENCE) for line in top[: header.line])

    csv.field_size_limit(ROW_LIMIT_CHARACTERS)  # the module has no limit per reader
    reader = csv.reader(
        chain(top[header.line :], lines), delimiter=header.delimiter, skipinitialspace=True, strict=True
    )
    while True:
        lines_before = reader.line_num
        place = file.line(header.line + lines_before + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            advice = "Put the whole cell in double quotes, and double any quote within it."
            file.lose(InputError(f"{place}: {_explain(error)}. {advice}"), records=reader.line_num - lines_before)
            continue
        if cells is None:
            return
        stripped = [cell.strip() for cell in cells]
        if not any(stripped) or stripped == header.names:  # files joined with `cat` repeat their header
            continue
        if fenced and stripped == [CODE_FENCE]:
            continue
        if any(stripped[len(header.names) :]) or len(cells) < min(width, max(needed) + 1):
            problem = f"{len(cells)} cell(s), but the header on line {header.line} has {width}"
            advice = f"Put double quotes around a cell that holds {header.delimiter!r} or a line break"
            file.lose(InputError(f"{place}: {problem}. {advice}, or remove the row."), records=1)
            continue
        yield place, {name: cells[index] for index, name in needed.items()}


def starts_with_header(text: str, column: str | None) -> bool:
    """Whether a file that is not named as a table is one. Prose may have "text" between commas, hence the caution."""
    header = _as_header(text.lstrip().partition("\n")[0], 1, column)
    if header is None:
        return False
    if column or header.delimiter == "\t":
        return True
    return len(header.names) > 1 and all(name.isidentifier() for name in header.names)


def _find_header(top: list[str], file: DataFile) -> Header:
    filled = [(number, line) for number, line in enumerate(top, 1) if line.strip()]
    candidates = [_as_header(line, number, file.column) for number, line in filled]
    for header, following in zip(candidates, [*candidates[1:], None], strict=True):
        if header is None or _is_data_row(header, top, file.column):
            continue
        # A title may itself be a column's name, such as "Prompt".
        if not (following and _named(header) == 1 and _named(following) > 1 and _is_tidy(following)):
            return header
    readings = [
        Header(number, delimiter, _cells(line, delimiter)) for number, line in filled for delimiter in DELIMITERS
    ]
    likeliest = next((header for header in readings if _named(header) > 1 and _is_tidy(header)), readings[0])
    advice = f" If the file has no header, add one, within its first {HEADER_SEARCH_LINES} lines."
    raise no_content_column(likeliest.names, file.column, advice).at(file.line(likeliest.line))


def _is_data_row(candidate: Header, top: list[str], column: str | None) -> bool:
    """Whether a line that names a column is data.

    Below the header `id,type,content`, the row `1,text,Hello` must not pass for a header below a title.
    """
    rows = [_cells(line, candidate.delimiter) for line in top]
    if not any(sum(map(bool, row)) >= max(_named(candidate), 2) for row in rows[: candidate.line - 1]):
        return False
    at = next(index for index, name in enumerate(candidate.names) if holds_content(name, column))
    recurs = any(row != candidate.names and row[at : at + 1] == [candidate.names[at]] for row in rows)
    return recurs or not _is_tidy(candidate)


def _as_header(line: str, number: int, column: str | None) -> Header | None:
    readings = [Header(number, delimiter, _cells(line, delimiter)) for delimiter in DELIMITERS if delimiter in line]
    readings = [header for header in readings if len(header.names) > 1]
    readings.append(Header(number, NO_DELIMITER, _cells(line, NO_DELIMITER)))
    readings = [header for header in readings if any(holds_content(name, column) for name in header.names)]
    return max(readings, key=lambda header: len(header.names), default=None)


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _named(header: Header) -> int:
    return sum(map(bool, header.names))


def _is_tidy(header: Header) -> bool:
    return all(HEADER_CELL.fullmatch(name) and not name.isdigit() for name in header.names)


def _explain(error: csv.Error) -> str:
    if "field limit" in str(error):
        return f"a quote is never closed, or a cell is longer than {ROW_LIMIT_CHARACTERS:,} characters"
    return "a quote is never closed" if "end of data" in str(error) else "text follows a cell's closing quote"
