"""What vLLM reads from a model's small files when a request leaves it open: where to stop, and how to sample."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kiln.core.checkpoint.source import read_json_object
from kiln.core.evaluation.chat_api import STOP_TOKEN
from kiln.core.evaluation.gaps import Gap

DEFAULTS = "generation defaults"
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")


def default_faults(original: Path, candidate: Path) -> Iterator[Gap]:
    """A few greedy replies can show neither all of a model's stop tokens nor how it samples."""
    theirs, ours = _generation_config(original), _generation_config(candidate)
    if (_stop_ids(theirs), _stop_text(original)) != (_stop_ids(ours), _stop_text(candidate)):
        yield Gap(STOP_TOKEN, "its stop tokens are not the original's", "faithful", "fail")
    if keys := [key for key in SAMPLING_KEYS if theirs.get(key) != ours.get(key)]:
        yield Gap(DEFAULTS, f"its default for {' and '.join(keys)} is not the original's", "faithful", "fail")


def _read(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _generation_config(folder: Path) -> dict[str, Any]:
    return _read(folder / "generation_config.json") or _read(folder / "config.json")


def _stop_ids(config: dict[str, Any]) -> set[object]:
    ids = config.get("eos_token_id")
    return set(ids if isinstance(ids, list) else [ids])


def _stop_text(folder: Path) -> object:
    settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    token = settings.get("eos_token")
    return token.get("content") if isinstance(token, dict) else token
