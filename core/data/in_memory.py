"""Rows that a program holds, saved as JSON Lines so that they are read, drawn and cached as any file's are."""

import json
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kiln.core.disk.files import atomic_file, file_sha256
from kiln.core.errors import InputError

MAX_ROWS = 1_000_000  # a stream may have no end
_FORMS = "a path, a list of strings or of chats, or one split of a datasets.Dataset"


def save_rows(rows: Any, folder: Path) -> Path:
    """Write them into `folder`, under a name that their content decides."""
    # A dict, a DatasetDict and a DataFrame would give their keys, which would pass for texts.
    if not isinstance(rows, Iterable) or isinstance(rows, bytes) or hasattr(rows, "keys"):
        raise InputError(f"Data cannot be of type {type(rows).__name__}. Give {_FORMS}.")
    count, draft = 0, folder / f"{uuid.uuid4().hex}.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_file(draft) as scratch, scratch.open("w", encoding="ascii") as file:
        for count, row in enumerate(rows, 1):
            if count > MAX_ROWS:
                raise InputError(f"The data has more than {MAX_ROWS:,} rows. Give a part of it, or save it to a file.")
            file.write(json.dumps(_as_record(row, count), default=_plain) + "\n")
        if not count:
            raise InputError(f"The data has no rows. Give {_FORMS}.")
    return draft.replace(folder / f"{file_sha256(draft)[:32]}.jsonl")


def _as_record(row: Any, number: int) -> Mapping[str, Any]:
    if isinstance(row, str):
        return {"text": row}
    if isinstance(row, list | tuple):
        return {"messages": row}
    if isinstance(row, Mapping):
        return dict(row)
    raise InputError(f"Row {number} of the data is of type {type(row).__name__}. A row is a string, a chat or a dict.")


def _plain(value: Any) -> Any:
    """Arrays become lists. Anything else, such as a date or an image, is no text."""
    return value.tolist() if hasattr(value, "tolist") else None
