"""Results as JSON files, each with the version of its format."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from kiln.core.disk.files import atomic_file, read_bytes
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import InputError

FORMAT_VERSION = 1
MAX_BYTES = 1 << 30

Value = TypeVar("Value")


def save_results(path: Path, kind: Any, value: object, version: int = FORMAT_VERSION) -> None:
    document = {"format_version": version, "results": TypeAdapter(kind).dump_python(value, mode="json")}
    with atomic_file(path) as scratch:
        scratch.write_text(json.dumps(document, allow_nan=False) + "\n", encoding="utf-8")


def load_results(path: Path, kind: type[Value], version: int = FORMAT_VERSION) -> Value:
    damaged = InputError(f"{path} is damaged, or is not a file of Kiln's benchmark results. Measure them again.")
    try:
        document = json.loads(read_bytes(path, MAX_BYTES))
        check_format_version(document["format_version"], version, path)
        return TypeAdapter(kind).validate_python(document["results"])
    except (ValueError, KeyError, TypeError, ValidationError, RecursionError):
        raise damaged from None
