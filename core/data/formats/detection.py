"""Which reader a file gets: by its first bytes where they tell, and otherwise by its name."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath

from kiln.core.data.formats.delimited import read_delimited, starts_with_header
from kiln.core.data.formats.files import DataFile, Records
from kiln.core.data.formats.json_values import read_json
from kiln.core.data.formats.parquet import read_parquet
from kiln.core.data.formats.pickled import read_pickle
from kiln.core.data.formats.plain import read_markdown, read_plain
from kiln.core.disk.text import DAMAGE, decode
from kiln.core.errors import InputError

READERS: dict[str, Callable[[DataFile], Records]] = {
    "json": read_json,
    "delimited": read_delimited,
    "parquet": read_parquet,
    "pickle": read_pickle,
    "plain": read_plain,
    "markdown": read_markdown,
}
FORMAT_BY_SUFFIX = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "delimited",
    ".tsv": "delimited",
    ".parquet": "parquet",
    ".pkl": "pickle",
    ".pickle": "pickle",
    ".txt": "plain",
    ".text": "plain",
    ".md": "markdown",
}
READABLE = ".jsonl, .json, .csv, .tsv, .parquet, .pkl, .txt and .md files, plain or with gzip"
UNREADABLE_BY_MAGIC = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file. Save it as CSV or text",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"%PDF-": "a PDF. Save its text as .txt",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
# As in requests.jsonl.3.gz and requests.jsonl-20260131.
ROTATION_AND_GZIP = re.compile(r"([.-][\d_-]+)?(\.gz)?$")
NOT_DATA = re.compile(r"[.~].*|(readme|licen[cs]e|notice|changelog)(\.\w+)?|dataset_(infos?|dict)\.json")
JSON_START = re.compile(r'\s*(\[\s*)*\{\s*"')


def format_by_name(name: str) -> str | None:
    return FORMAT_BY_SUFFIX.get(PurePosixPath(ROTATION_AND_GZIP.sub("", name.lower(), count=1)).suffix)


def is_data_file(name: str) -> bool:
    """Whether a file in a folder or dataset is read."""
    return format_by_name(name) is not None and _may_be_data(name)


def has_unknown_format(name: str) -> bool:
    return format_by_name(name) is None and _may_be_data(name)


def read_records(file: DataFile) -> Records:
    return READERS[_detect(file)](file)


def _may_be_data(name: str) -> bool:
    return not NOT_DATA.fullmatch(PurePosixPath(name.lower()).name)


def _detect(file: DataFile) -> str:
    head = next(file.for_preview().chunks(), b"")
    for magic, problem in UNREADABLE_BY_MAGIC.items():
        if head.startswith(magic):
            raise InputError(f"{file.name} is {problem}.")
    if head[257:262] == b"ustar" and b"\0" in head[:257]:
        raise InputError(f"{file.name} is a tar archive. Unpack it, and name the folder.")
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    named = format_by_name(file.name)
    if named not in (None, "plain") or (named and file.text_unit):
        return str(named)
    # Logs have all sorts of names, and Excel's "Unicode Text" is a table named .txt.
    text = next(decode([head], file.name, mark_damage=bool(file.on_loss))).lstrip(DAMAGE)
    if JSON_START.match(text):
        return "json"
    if starts_with_header(text, file.column):
        return "delimited"
    if named is None and file.text_unit is None:
        raise InputError(f"Cannot tell the format of {file.name}. Rename it: Kiln reads {READABLE}.")
    return "plain"
