"""Which reader a file gets. Its name decides, unless that is .txt or has no known ending."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath

from kiln.core.data.formats.arrow import read_arrow, read_parquet
from kiln.core.data.formats.delimited import find_header, read_delimited
from kiln.core.data.formats.files import DataFile, Records
from kiln.core.data.formats.json_values import read_json
from kiln.core.data.formats.pickled import read_pickle
from kiln.core.data.formats.plain import read_plain
from kiln.core.data.rows import holds_content
from kiln.core.errors import InputError

READERS: dict[str, Callable[[DataFile], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".pkl", ".pickle"), read_pickle),
    **dict.fromkeys((".txt", ".text"), read_plain),
    ".md": partial(read_plain, default_unit="file"),
    ".parquet": read_parquet,
    ".arrow": read_arrow,
}
READABLE = f"{', '.join(READERS)}, and text in gzip"
ROTATION_AND_GZIP = re.compile(r"([.-][\d_-]+)?(\.gz)?$")  # as in requests.jsonl.3.gz and requests.jsonl-20260131
NOT_DATA = re.compile(r"[.~].*|(readme|licen[cs]e|notice|changelog)(\.\w+)?|dataset_(infos?|dict)\.json")
JSON_OBJECT = re.compile(r'\{\s*"[^"]')


def format_by_name(name: str) -> str | None:
    suffix = PurePosixPath(ROTATION_AND_GZIP.sub("", name.lower(), count=1)).suffix
    return suffix if suffix in READERS else None


def may_be_data(name: str) -> bool:
    return not NOT_DATA.fullmatch(PurePosixPath(name.lower()).name)


def is_data_file(name: str) -> bool:
    """Whether a file in a folder or dataset is read."""
    return bool(format_by_name(name)) and may_be_data(name)


def read_records(file: DataFile) -> Records:
    if file.head.startswith(b"version https://git-lfs"):
        raise InputError(f"{file.name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    reader = READERS.get(".parquet" if file.head.startswith(b"PAR1\x15") else format_by_name(file.name) or "")
    if reader not in (None, read_plain) or file.text_unit:
        return (reader or read_plain)(file)
    # Logs have all sorts of names and banners, and Excel's "Unicode Text" is a table named .txt.
    lines, (_, delimiter, names) = [line for line in file.preview() if line.strip()], find_header(file)
    is_table = file.column or delimiter == "\t" or (len(names) > 1 and all(map(str.isidentifier, names)))
    objects = sum(bool(JSON_OBJECT.match(line)) for line in lines)
    if 2 * objects > len(lines) or (file.on_loss and objects) or JSON_OBJECT.match("".join(lines).lstrip("[ \t\n")):
        return read_json(file)
    if is_table and any(holds_content(name, file.column) for name in names):
        return read_delimited(file)
    if file.on_loss and 2 * sum(bool(JSON_OBJECT.search(line)) for line in lines) > len(lines):
        return read_json(file)  # which refuses a prefix before each record, where plain text would hide it
    if not reader:
        raise InputError(f"Cannot tell the format of {file.name}. Unpack, export or rename it: Kiln reads {READABLE}.")
    return reader(file)
