"""Find a checkpoint, in a folder or on the hub, and pin it to a revision."""

import errno
import glob
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.file_download import repo_folder_name

from kiln.core.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CHAT_TEMPLATES,
    COMPANION_FILES,
    PICKLED_FILE,
    PICKLED_INDEX,
    SINGLE_FILE,
    WEIGHTS_INDEX,
    read_json_object,
    read_weight_map,
    weight_files,
)
from kiln.core.checkpoint.hub_access import LOOKUP_TIMEOUT_SECONDS, ask, is_refusal
from kiln.core.disk.files import atomic_file
from kiln.core.errors import InputError, KilnError, WriteError

log = logging.getLogger(__name__)

ADDRESSES = ("models:/", "runs:/", "s3://")
EMBEDDING_MODULES = "modules.json"  # sentence-transformers'
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_SNAPSHOT = re.compile(r"(?:.*/)?models--([^/]+)/snapshots/[0-9a-f]{40}/?")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


@dataclass(frozen=True)
class ModelSource:
    model: str  # a hub id, an absolute folder, or an address
    commit: str | None  # None unless it is on the hub
    revision: str | None = field(default=None, compare=False)  # the branch or tag that led to the commit
    base: "ModelSource | None" = None  # if this is an adapter

    @property
    def label(self) -> str:
        return model_label(self.model)

    @property
    def folder(self) -> Path | None:
        """Where all its files lie already. None if they must be fetched."""
        return None if self.commit else Path(self.model)

    @property
    def links(self) -> dict[str, str]:
        """Where it came from, as tags of a run."""
        return {}

    def read_config(self) -> dict[str, Any]:
        return read_json_object(self.config_path())

    def config_path(self) -> Path:
        """config.json in the folder that `fetch` gives, or in its base's, without fetching the weights."""
        if self.base:
            return self.base.config_path()
        if self.commit is None:
            return self.download(["config.json"]) / "config.json"
        try:
            return Path(hf_hub_download(self.model, "config.json", revision=self.commit))
        except Exception as error:
            raise _hub_error(self.model, self.commit, error) from None

    def adapter_config(self) -> Path | None:
        if self.commit is None:
            return path if (path := self.download([ADAPTER_CONFIG]) / ADAPTER_CONFIG).is_file() else None
        if cached := try_to_load_from_cache(self.model, ADAPTER_CONFIG, revision=self.commit):
            return Path(cached) if isinstance(cached, str) else None
        with suppress(Exception):  # if the hub is away, the next request says so
            return Path(hf_hub_download(self.model, ADAPTER_CONFIG, revision=self.commit))
        return None

    def has_own_weights(self) -> bool:
        """Whether a whole model's weights are here, and not only an adapter's."""
        if self.folder:
            return bool(weight_files(self.folder))
        return not {SINGLE_FILE, WEIGHTS_INDEX, PICKLED_FILE, PICKLED_INDEX}.isdisjoint(self.file_names())

    def file_names(self) -> list[str]:
        try:
            return [one.path for one in ask(lambda: list(HfApi().list_repo_tree(self.model, revision=self.commit)))]
        except Exception as error:
            raise _hub_error(self.model, str(self.commit), error) from None

    def fetch(self) -> Path:
        """The local folder, downloading only what Kiln reads."""
        if self.folder:
            return self.folder
        small = ["config.json", ADAPTER_CONFIG, EMBEDDING_MODULES, *COMPANION_FILES, CHAT_TEMPLATES]
        if self.base:
            return self.download([*small, *ADAPTER_FILES])
        for index, pattern in ((WEIGHTS_INDEX, "model*.safetensors"), (PICKLED_INDEX, "pytorch_model*.bin")):
            shards = set(read_weight_map(self.download([*small, index]), index).values())
            if weight_files(folder := self.download(sorted(map(glob.escape, shards)) or [pattern])):
                return folder
        self.file_names()  # if the hub does not list the files, its client gives what the cache has, without a word
        return folder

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
    """What a model is called in all its revisions: a cached snapshot by its hub id, a version by its name."""
    if model.startswith("models:/"):
        return re.split("[/@]", model)[1]
    snapshot = _SNAPSHOT.fullmatch(model)
    return snapshot[1].replace("--", "/") if snapshot else model


def locate_model(model: str, revision: str | None = None) -> ModelSource:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise InputError(f"{model} is a folder, which has no revision. Remove the revision.")
        if not any((path / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
            raise InputError(f"{model} has no config.json. Give the folder that holds it and the weights.")
        return ModelSource(str(path.resolve()), None)
    if model.startswith(ADDRESSES):
        raise InputError("This command cannot fetch a model from MLflow or S3. Give its folder.")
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
        f"cannot be reached ({type(error).__name__}). Check the name and the network. To bring it, run "
        f"`hf download {model} --revision {revision} --local-dir DIR` on another host, copy DIR, and give that folder."
        + cached
    )
