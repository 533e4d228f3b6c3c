"""A task's problems from a local file, in any form that data files may take."""

from typing import Any

from kiln.core.data.cells import nested_or_text
from kiln.core.data.formats.files import DataFile
from kiln.core.data.formats.readers import format_by_name, read_records
from kiln.core.data.sources import resolve_source
from kiln.core.errors import InputError

MAX_PROBLEMS = 100_000
NEVER_EMPTY = ("question", "answer")  # lm-eval would score such a problem, and both models would get it wrong

Problem = dict[str, Any]


def read_problems(source: str) -> list[Problem]:
    problems: list[Problem] = []
    places: list[str] = []
    found = resolve_source(source)
    for name, path in found.files().items():
        for place, record in read_records(
            DataFile(path, name, found.options.column, every_column=True, any_columns=True)
        ):
            if not isinstance(record, dict):
                raise InputError(f"{place}: a problem has named columns, such as question and answer. Save it so.")
            problem = {_column(key): _tidy(value) for key, value in record.items()}
            if format_by_name(name) in (".csv", ".tsv", ".txt"):
                problem = {key: _listed(key, value) for key, value in problem.items()}
            if any(value not in ("", None) for value in problem.values()):
                problems.append(problem)
                places.append(place)
            if len(problems) > MAX_PROBLEMS:
                raise InputError(f"{source} has more than {MAX_PROBLEMS:,} problems. Give fewer.")
    if not problems:
        raise InputError(f"{source} has no problems. Check that it is the right file.")
    for column in (column for column in NEVER_EMPTY if any(column in problem for problem in problems)):
        for place, problem in zip(places, problems, strict=True):
            if problem.get(column) in ("", None):
                raise InputError(f"{place}: the problem has no {column}. Fill it in, or remove the row.")
    return problems


def _column(key: object) -> str:
    """Lower a capitalised heading. Names such as answerKey, or the choices A to D, stay as they are."""
    name = str(key).strip()
    return name.lower() if len(name) > 1 and (name.istitle() or name.isupper()) else name


def _tidy(value: Any) -> Any:
    return value.replace("\r\n", "\n").replace("\r", "\n").strip() if isinstance(value, str) else value


def _listed(key: str, value: Any) -> Any:
    """A table keeps a list, such as the choices, as text. A question or an answer is text, whatever it looks like."""
    return value if key in (*NEVER_EMPTY, "problem", "solution") else nested_or_text(value)
