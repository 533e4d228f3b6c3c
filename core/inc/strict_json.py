"""JSON in which a repeated key is an error, where `json` would silently keep the last."""

import json
from typing import Any

from kiln.core.errors import InputError


def parse_json(text: str, origin: str, remedy: str) -> Any:
    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = {}
        for key, value in pairs:
            if key in entries:
                raise InputError(f"{origin} has the key '{key}' twice. Keep one.")
            entries[key] = value
        return entries

    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({error}). {remedy}") from None
