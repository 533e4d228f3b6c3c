"""Copy a checkpoint's small files into a bundle, without the paths that transformers and trainers note in them."""

import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kiln.core.checkpoint.files import read_json_object

SETTINGS_FILES = ("config.json", "tokenizer_config.json", "generation_config.json")
# Such as _name_or_path and tokenizer_file. Loaders replace them with the folder that they are given.
_PATH_KEY = re.compile(r"_(?:path|file|dir)$")


def without_paths(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(without_paths, value))
    if not isinstance(value, dict):
        return value
    paths = {key for key, entry in value.items() if isinstance(entry, str) and _PATH_KEY.search(key)}
    return {key: without_paths(entry) for key, entry in value.items() if key not in paths}


def copy_companions(source: Path, names: Iterable[str], into: Path) -> None:
    """Copy these files. A file that names no path keeps its bytes."""
    for name in names:
        (into / name).parent.mkdir(parents=True, exist_ok=True)
        settings = read_json_object(source / name) if name in SETTINGS_FILES else {}
        if (cleaned := without_paths(settings)) == settings:
            shutil.copyfile(source / name, into / name)
        else:
            (into / name).write_text(json.dumps(cleaned, indent=2) + "\n", encoding="utf-8")
