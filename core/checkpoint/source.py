"""Find a checkpoint, in a folder or on the hub, and pin it to a revision."""

import errno
import glob
import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from kiln.core.checkpoint.hub_access import LOOKUP_TIMEOUT_SECONDS, ask, is_refusal
from kiln.core.disk.files import atomic_file, read_bytes
from kiln.core.errors import InputError, KilnError, WriteError

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 64 << 20
SINGLE_FILE = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# Copied into a bundle as they are.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tokenizer.model.v3",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
COMPANION_FILES = (
    *TOKENIZER_FILES,
    "generation_config.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
    "USE_POLICY.md",
)
CHAT_TEMPLATES = "additional_chat_templates/*.jinja"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(r"(?:.*/)?models--([^/]+)/snapshots/[0-9a-f]{40}/?")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


@dataclass(frozen=True)
class ModelSource:
    model: str  # a hub id, or an absolute folder
    commit: str | None  # None for a folder
    revision: str | None = field(default=None, compare=False)  # the branch or tag that led to the commit

    @property
    def label(self) -> str:
        return model_label(self.model)

    def read_config(self) -> dict[str, Any]:
        return read_json_object(self.config_path())

    def config_path(self) -> Path:
        """config.json in the folder that `fetch` gives, without fetching the weights."""
        if self.commit is None:
            return Path(self.model) / "config.json"
        try:
            return Path(hf_hub_download(self.model, "config.json", revision=self.commit))
        except Exception as error:
            raise _hub_error(self.model, self.commit, error) from None

    def fetch(self) -> Path:
        """The local folder, downloading only what Kiln reads."""
        if self.commit is None:
            return Path(self.model)
        names = ["config.json", SINGLE_FILE, WEIGHTS_INDEX, *COMPANION_FILES, CHAT_TEMPLATES]
        folder = self._snapshot(names)
        if not ((folder / SINGLE_FILE).exists() or (folder / WEIGHTS_INDEX).exists()):
            # If the hub does not list the files, its client gives what the cache has, without a word.
            try:
                ask(lambda: list(HfApi().list_repo_tree(self.model, revision=self.commit)))
            except Exception as error:
                raise _hub_error(self.model, self.commit, error) from None
            self._snapshot(names)
        shards = sorted(set(read_weight_map(folder).values()))
        return self.download([glob.escape(shard) for shard in shards] or [SINGLE_FILE])

    def download(self, patterns: list[str]) -> Path:
        """The local folder, with those of these files that exist."""
        if self.commit is None:
            return Path(self.model)
        folder = self._snapshot(patterns)
        # The client notes where a branch points only if it is asked by branch. Without the hub, nothing else tells.
        if self.revision and self.revision != self.commit:
            with suppress(OSError, KilnError), atomic_file(_cache_folder(self.model) / "refs" / self.revision) as ref:
                ref.write_text(self.commit)  # a cache may be shared, and read-only
        return folder

    def _snapshot(self, patterns: list[str]) -> Path:
        try:
            return Path(snapshot_download(self.model, revision=self.commit, allow_patterns=patterns))
        except Exception as error:
            raise _hub_error(self.model, str(self.commit), error) from None


def model_label(model: str) -> str:
    """What a model is called: a snapshot in a Hugging Face cache by its hub id, and anything else as it is given."""
    snapshot = _SNAPSHOT.fullmatch(model)
    return snapshot[1].replace("--", "/") if snapshot else model


def locate_model(model: str, revision: str | None = None) -> ModelSource:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise InputError(f"{model} is a folder, which has no revision. Remove the revision.")
        if not (path / "config.json").is_file():
            raise InputError(f"{model} has no config.json. Give the folder that holds it and the safetensors files.")
        return ModelSource(str(path.resolve()), None)
    if path.exists():
        raise InputError(f"The model {model} is a file. Give the checkpoint's folder.")
    if not _HUB_ID.fullmatch(model):
        raise InputError(f"The model {model} was not found. Give a checkpoint folder, or a hub id such as org/name.")
    return ModelSource(model, _resolve_commit(model, revision or "main"), revision or "main")


def _resolve_commit(model: str, revision: str) -> str:
    if _COMMIT.fullmatch(revision):
        return revision
    try:
        return str(ask(lambda: HfApi().model_info(model, revision=revision, timeout=LOOKUP_TIMEOUT_SECONDS)).sha)
    except Exception as error:
        cached = None if is_refusal(error) else try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise _hub_error(model, revision, error) from None
    commit = Path(cached).parent.name
    log.warning("The hub cannot be reached, so %s is taken as it was last fetched, at commit %s.", model, commit)
    return commit


def _cache_folder(model: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=model, repo_type="model")


def _hub_error(model: str, revision: str, error: Exception) -> KilnError:
    if is_refusal(error):
        return InputError(
            f"The model {model} is not a folder, and the hub does not offer it at revision {revision}. "
            "Check the spelling; for a private or gated model, set HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return WriteError(f"Cannot store {model} in {constants.HF_HUB_CACHE}: {error.strerror}. Set HF_HOME elsewhere.")
    others = sorted({path.name for path in _cache_folder(model).glob("snapshots/*")} - {revision})
    cached = f" Or give a cached commit as the revision: {', '.join(others[:3])}." if others else ""
    return InputError(
        f"The model {model} is not a folder, its revision {revision} is not whole in the local cache, and the hub "
        f"cannot be reached ({type(error).__name__}). Check the name and the network, or give a checkpoint folder."
        + cached
    )


def read_weight_map(folder: Path) -> dict[str, str]:
    """Tensor -> shard. Empty for a checkpoint in a single file."""
    if (folder / SINGLE_FILE).exists():
        return {}
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        raise InputError(
            f"{folder} has neither {SINGLE_FILE} nor {WEIGHTS_INDEX}. Kiln does not load pickled weights (.bin, .pt), "
            "which can run code. If you trust them, convert them to safetensors with transformers' save_pretrained."
        )
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{index} has no weight_map. Restore the file from its source.")
    for file in weight_map.values():
        if not isinstance(file, str) or Path(file).name != file or file in ("", "..") or "\0" in file:
            raise InputError(f"{index} names {file!r}, which is not a file in its own folder. Fetch it again.")
    return weight_map


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_bytes(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. Restore the file from its source.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object. Restore the file from its source.")
    return value
