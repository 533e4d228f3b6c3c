"""Find a model that may be in MLflow or on S3. Its files are fetched when they are asked for."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from kiln.core.checkpoint.files import ADAPTER_CONFIG, MAX_WEIGHT_FILES
from kiln.core.checkpoint.source import ADDRESSES, ModelSource, locate_model
from kiln.core.disk.cache import Entry, cache_entry
from kiln.core.disk.files import atomic_file, fingerprint
from kiln.core.disk.home import open_home
from kiln.core.disk.s3 import S3, open_prefix
from kiln.core.errors import InputError, KilnError, WriteError
from kiln.core.secrets import without_secrets

SOURCE_RUN, SOURCE_PAGE = "kiln.source_run", "kiln.source_page"
FLAVOR_FOLDERS = ("components/tokenizer/", "model/", "peft/")  # where mlflow.transformers keeps a model's parts
_RUN = re.compile(r"runs:/+(\w+)")
_LOGGED_MODEL = re.compile(r"models:/(m-[0-9a-f]{32})/?")


@dataclass(frozen=True)
class StoredModel(ModelSource):
    files: dict[str, str] = field(default_factory=dict, compare=False)  # name -> its path in the store
    copy: Callable[[str, Path], object] = field(default=print, compare=False)  # from such a path to a file
    place: Any = field(default=None, compare=False)  # a folder in the cache, or one that ends with this object
    tags: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def folder(self) -> None:
        return None

    @property
    def links(self) -> dict[str, str]:
        return self.tags

    def file_names(self) -> list[str]:
        return list(self.files)

    def download(self, patterns: list[str]) -> Path:
        folder = self.place if isinstance(self.place, Path) else Path(self.place.name) / "files"
        with Entry(folder).locked():
            folder.mkdir(parents=True, exist_ok=True)
            for name, path in self.files.items():
                if any(fnmatchcase(name, pattern) for pattern in patterns) and not (folder / name).is_file():
                    with _explained(self.model), atomic_file(folder / name) as scratch:
                        self.copy(path, scratch)
            folder.touch()  # pruning goes by the last use
        return folder


def locate(model: str, revision: str | None = None) -> ModelSource:
    if not model.startswith(ADDRESSES):
        return locate_model(model, revision)
    if revision:
        raise InputError(f"{model} has no revision: only a model on the hub has. Remove the revision.")
    with _explained(model):
        return _on_s3(model) if model.startswith(S3) else _in_mlflow(model)


def _on_s3(address: str) -> StoredModel:
    with open_prefix(address) as prefix:
        objects = {one.key: one for one in prefix.objects() if _may_be_read(one.name)}

    def copy(key: str, path: Path) -> None:
        with open_prefix(address) as prefix, path.open("wb") as file:
            found = prefix.client.get_object(Bucket=prefix.bucket, Key=key, IfMatch=objects[key].etag)
            shutil.copyfileobj(found["Body"], file, 1 << 20)

    identity = [address, {key: (one.etag, one.size) for key, one in objects.items()}]
    return _stored(address.rstrip("/"), {one.name: key for key, one in objects.items()}, copy, identity, {})


def _in_mlflow(address: str) -> StoredModel:
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    from kiln.tasks.registry.search import copy_id
    from kiln.tasks.registry.versions import resolve_version
    from kiln.tasks.runtime.tracking import mlflow_client
    from kiln.tasks.servers.addresses import lasting_addresses

    client, logged_id = mlflow_client(home := open_home()), None  # a logged model is final, and a run's files are not
    if run := _RUN.match(address):
        run_id = run[1]
    elif logged := _LOGGED_MODEL.fullmatch(address):
        logged_id, run_id = logged[1], client.get_logged_model(logged[1]).source_run_id
    else:
        version = resolve_version(client, address)
        address, run_id = f"models:/{version.name}/{version.version}", version.run_id
        logged_id = copy_id(client, version)
    tags = {}
    if run_id:
        page = lasting_addresses(home).mlflow_page(client.get_run(run_id).info.experiment_id, run_id)
        tags = {SOURCE_RUN: run_id} | ({SOURCE_PAGE: page} if page else {})
    store = get_artifact_repository(address, client.tracking_uri)

    def listed(folder: str) -> Iterator[str]:
        for entry in store.list_artifacts(folder or None):
            path = f"{folder}/{PurePosixPath(entry.path).name}".lstrip("/")
            if entry.is_dir and _may_be_read(f"{path}/"):
                yield from listed(path)
            elif not entry.is_dir:
                yield path

    def copy(path: str, target: Path) -> None:
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            Path(store.download_artifacts(path, scratch)).replace(target)

    return _stored(address, {path: path for path in listed("") if _may_be_read(path)}, copy, logged_id, tags)


def _may_be_read(path: str) -> bool:
    """Not a trainer's checkpoints below the model, nor a name that would lead out of the folder."""
    folder = path.rpartition("/")[0]
    known = ("", "components", "additional_chat_templates", "components/tokenizer/additional_chat_templates")
    return (
        (folder in known or f"{folder}/" in FLAVOR_FOLDERS)
        and PurePosixPath(path).name not in ("", "..")
        and path[0] != "/"
    )


def _stored(
    address: str, paths: dict[str, str], copy: Callable[[str, Path], object], identity: Any, tags: dict[str, str]
) -> StoredModel:
    """`identity` changes whenever the files do. Without one they are fetched anew for each run."""
    if len(paths) > MAX_WEIGHT_FILES:
        raise InputError(
            f"{address} holds over {MAX_WEIGHT_FILES:,} files. Give the address of the model's own folder."
        )
    files = dict(paths)
    for folder in FLAVOR_FOLDERS if "MLmodel" in paths else ():
        files |= {name.removeprefix(folder): files.pop(name) for name in paths if name.startswith(folder)}
    if not files.keys() & {"config.json", ADAPTER_CONFIG}:
        raise InputError(
            f"{address} has no config.json. Give the address of a folder that save_pretrained wrote, or of a model "
            "that mlflow.transformers logged with its weights."
        )
    (models := open_home().cache / "fetched").mkdir(exist_ok=True)
    place = (
        cache_entry(models.parent, models.name, fingerprint(identity)).folder
        if identity
        else tempfile.TemporaryDirectory(dir=models)
    )
    return StoredModel(address, None, files=files, copy=copy, place=place, tags=tags)


@contextmanager
def _explained(address: str) -> Iterator[None]:
    try:
        yield
    except KilnError:
        raise
    except Exception as error:  # MLflow passes on whatever its store's client raises
        detail = without_secrets(str(error)).strip().partition("\n")[0][:300]
        if "No space left" in str(error):
            raise WriteError(f"There is no room under KILN_HOME for {address}. Make room, and run again.") from None
        raise InputError(f"Cannot read {address}: {detail} Check the address and the store's login.") from None
