"""What vLLM reads from a model's small files: how to write a chat, where to stop, and how to sample."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kiln.core.checkpoint.files import CHAT_TEMPLATES, PROCESSOR_FILES, TOKENIZER_FILES, read_json_object
from kiln.core.checkpoint.tokenizer import read_tokenizer
from kiln.core.data.apis.chat_completions import read_chat_request
from kiln.core.data.chats import RowError
from kiln.core.data.rendering import Renderer
from kiln.core.disk.files import files_sha256, fingerprint
from kiln.core.errors import InputError
from kiln.core.evaluation.chat_api import OTHER_PROMPTS, STOP_TOKEN, ChatRequest
from kiln.core.evaluation.gaps import Gap

DEFAULTS = "generation defaults"
# With what vLLM takes where a key is missing.
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "max_new_tokens": None}


def default_faults(original: Path, candidate: Path) -> Iterator[Gap]:
    """A few greedy replies can show neither all of a model's stop tokens nor how it samples."""
    theirs, ours = _generation_config(original), _generation_config(candidate)
    if (_stop_ids(theirs), _stop_text(original)) != (_stop_ids(ours), _stop_text(candidate)):
        yield Gap(STOP_TOKEN, "its stop tokens are not the original's", "faithful", "fail")
    if keys := [key for key, unset in SAMPLING.items() if _value(theirs, key, unset) != _value(ours, key, unset)]:
        yield Gap(DEFAULTS, f"its default for {' and '.join(keys)} is not the original's", "faithful", "fail")


def template_faults(original: Path, candidate: Path, requests: Sequence[ChatRequest]) -> Iterator[Gap]:
    """Render with both, now. The servers' prompts cannot be compared if the original's are cached from another day."""
    if chat_files_key(original) != chat_files_key(candidate):
        theirs, ours = (_prompts(folder, requests) for folder in (original, candidate))
        if any(one not in (None, other) for one, other in zip(theirs, ours, strict=True)):
            yield OTHER_PROMPTS


def chat_files_key(folder: Path) -> str:
    """A hash of the files that decide a chat's answer, beside the weights and the config."""
    paths = (
        path
        for name in (*TOKENIZER_FILES, *PROCESSOR_FILES, CHAT_TEMPLATES, "generation_config.json")
        for path in folder.glob(name)
    )
    return fingerprint(files_sha256({path.name: path for path in paths}))


def _prompts(folder: Path, requests: Sequence[ChatRequest]) -> list[list[int] | None]:
    renderer = Renderer(read_tokenizer(folder, str(folder)))

    def tokens(request: ChatRequest) -> list[int] | None:
        try:
            chat = read_chat_request(request)
            return renderer.tokens(chat) if chat and renderer.tokenizer.chat_template else None
        except (RowError, InputError):
            return None

    return [tokens(request) for request in requests]


def _read(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _value(config: dict[str, Any], key: str, unset: object) -> object:
    return unset if config.get(key) is None else config[key]


def _generation_config(folder: Path) -> dict[str, Any]:
    return _read(folder / "generation_config.json") or _read(folder / "config.json")


def _stop_ids(config: dict[str, Any]) -> set[object]:
    ids = config.get("eos_token_id")
    return set(ids if isinstance(ids, list) else [ids])


def _stop_text(folder: Path) -> object:
    settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    token = settings.get("eos_token")
    return token.get("content") if isinstance(token, dict) else token
