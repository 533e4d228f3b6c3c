"""Fetch a model and hash its files. One that vLLM could not load as it lies is written anew into the cache."""

import json
import logging
import shutil
from functools import partial
from pathlib import Path

from torch import Tensor

from kiln.core.checkpoint.digests import hash_files
from kiln.core.checkpoint.files import ADAPTER_CONFIG, WEIGHTS_INDEX, is_weights
from kiln.core.checkpoint.shard_writer import LazyTensors, write_shards
from kiln.core.checkpoint.source import ModelSource
from kiln.core.checkpoint.tensors import Tensors
from kiln.core.disk.cache import cache_entry, input_key
from kiln.core.disk.ledger import Ledger
from kiln.core.models.given import GivenModel, read_given
from kiln.core.models.opening import open_checkpoint
from kiln.core.models.pinned import Model
from kiln.core.progress import Progress, no_progress

log = logging.getLogger(__name__)


def import_model(source: ModelSource, cache: Path, progress: Progress = no_progress) -> tuple[Model, bool]:
    """The model, and whether nothing had to be hashed or written."""
    folder = (source.base or source).fetch()
    given = read_given(folder, source.fetch() if source.base else None)
    digests, is_cached = hash_files(given.files, cache / "digests", progress)
    if given.needs == "nothing":
        return Model(open_checkpoint(folder), digests), is_cached

    def hash_folder(written: Path) -> dict[str, str]:
        paths = {path.relative_to(written).as_posix(): path for path in sorted(written.rglob("*")) if path.is_file()}
        return hash_files(paths, cache / "digests", progress)[0]

    entry = cache_entry(cache, "import", input_key("import", digests, given.needs == "config" and str(folder)))
    is_cached &= entry.ensure(partial(_write, given, progress), hash_folder)
    done = f"merged into {source.base.model}" if source.base else "brought into the form that vLLM loads"
    log.info("%s is %s, in %s.", source.model, done, entry.folder)
    return Model(open_checkpoint(entry.folder), digests, is_imported=True), is_cached


def _write(given: GivenModel, progress: Progress, folder: Path) -> None:
    tensors = given.tensors
    if given.needs == "config":
        for path in (tensors.folder / name for name in (*tensors.files, WEIGHTS_INDEX)):
            if path.exists():
                (folder / path.name).symlink_to(path.resolve())
    else:
        order = sorted(tensors.info, key=lambda name: (tensors.info[name].file, name))  # a pickle is opened once
        entries = [LazyTensors({name: tensors.info[name].nbytes}, partial(_read, tensors, name)) for name in order]
        write_shards(entries, folder, ledger := Ledger(folder, ""), progress)
        ledger.close()
    for name, path in given.files.items():
        if not is_weights(name) and name != ADAPTER_CONFIG:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(path, folder / name)
    (folder / "config.json").write_text(json.dumps(given.config, indent=2) + "\n", encoding="utf-8")


def _read(tensors: Tensors, name: str) -> dict[str, Tensor]:
    return {name: tensors.read(name)}
