"""Copy a version's weights out of the registry, in a form that may be published."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kiln.core.bundle.companions import SETTINGS_FILES, copy_companions
from kiln.core.bundle.manifest import CARD, MANIFEST, Manifest, is_bundle, read_manifest
from kiln.core.bundle.model_card import public_name
from kiln.core.disk.files import atomic_folder, check_writable, file_sha256, folder_sha256
from kiln.core.disk.s3 import Prefix, open_prefix
from kiln.core.errors import InputError, KilnError
from kiln.core.progress import Progress
from kiln.core.recipe import is_packaged
from kiln.serving.export.script import hash_list
from kiln.serving.flags import without_paths

SUMS = "SHA256SUMS"
# Intel's files name their own folder, and the files for each rank need Kiln's loader.
LEFT_OUT = ("inc/", "ranks/", CARD)


@dataclass(frozen=True)
class Copy:
    paths: dict[str, Path]  # by name, in the order of writing
    hashes: dict[str, str]

    @property
    def served(self) -> dict[str, str]:
        return {name: digest for name, digest in self.hashes.items() if name not in (SUMS, CARD, MANIFEST)}


@contextmanager
def publishable(bundle: Path, manifest: Manifest, card: str) -> Iterator[Copy]:
    """The bundle's files, with small ones written anew. The copy is a bundle itself."""
    hashes = {name: digest for name, digest in manifest.files.items() if not name.startswith(LEFT_OUT)}
    with tempfile.TemporaryDirectory() as name:
        copy_companions(bundle, hashes.keys() & set(SETTINGS_FILES), scratch := Path(name))
        (scratch / CARD).write_text(card, encoding="utf-8")
        hashes |= (anew := folder_sha256(scratch))
        (scratch / SUMS).write_text(hash_list({name: hashes[name] for name in hashes if name != CARD}), "utf-8")
        _without_private(manifest).model_copy(update={"files": hashes}).write(scratch)
        paths = {name: (scratch if name in anew else bundle) / name for name in hashes}
        ends = {name: file_sha256(scratch / name) for name in (SUMS, MANIFEST)}
        yield Copy({SUMS: scratch / SUMS, **paths, MANIFEST: scratch / MANIFEST}, hashes | ends)


def check_destination(folder: Path) -> None:
    """Only an earlier copy is replaced, and only if nothing was added to it and its card is as it was."""
    check_writable(folder)
    found = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    is_copy = SUMS in found and is_bundle(folder)
    if others := found - ({SUMS, MANIFEST, *read_manifest(folder).files} if is_copy else set()):
        raise InputError(f"{folder} holds {min(others)}, which no export wrote. Give --weights a new folder.")
    if CARD in found and file_sha256(folder / CARD) != read_manifest(folder).files[CARD]:
        raise InputError(f"{folder / CARD} has been edited. Move it away, or give --weights a new folder.")


def copy_to_folder(copy: Copy, folder: Path, progress: Progress) -> None:
    check_destination(folder)
    with atomic_folder(folder) as scratch:
        for done, (name, path) in enumerate(copy.paths.items()):
            progress(done, len(copy.paths), "files copied")
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            _check_arrived(copy, name, file_sha256(shutil.copyfile(path, scratch / name)))


def copy_to_bucket(copy: Copy, address: str, progress: Progress) -> None:
    """A prefix cannot be replaced in one step, so it takes one version only. Each object is read back."""
    with open_prefix(address, "write to") as prefix:
        held = {one.name: one.size for one in prefix.objects()}
        if held and (SUMS not in held or _stored_hash(prefix, SUMS) != copy.hashes[SUMS]):
            raise InputError(
                f"{address} holds other files, which servers may be using. Give each version a new prefix."
            )
        for done, (name, path) in enumerate(copy.paths.items()):
            progress(done, len(copy.paths), "files uploaded")
            if held.get(name) != path.stat().st_size or _stored_hash(prefix, name) != copy.hashes[name]:
                with path.open("rb") as file:
                    prefix.client.upload_fileobj(file, prefix.bucket, prefix.key(name))
                _check_arrived(copy, name, _stored_hash(prefix, name))


def _stored_hash(prefix: Prefix, name: str) -> str:
    digest = hashlib.sha256()
    for chunk in prefix.client.get_object(Bucket=prefix.bucket, Key=prefix.key(name))["Body"].iter_chunks(1 << 22):
        digest.update(chunk)
    return digest.hexdigest()


def _check_arrived(copy: Copy, name: str, found: str) -> None:
    if found != copy.hashes[name]:
        raise KilnError(f"{name} did not arrive whole. Check the registry's disk and the destination, and try again.")


def _without_private(manifest: Manifest) -> Manifest:
    """A manifest of version 1 names the folders of its model and its data."""
    recipe: dict[str, Any] = {key: manifest.recipe[key] for key in ("data", "quantization") if key in manifest.recipe}
    if not is_packaged(recipe.get("data", {}).get("source", "builtin:")):
        recipe["data"] = {key: value for key, value in recipe["data"].items() if key != "source"}
    judged = manifest.judged
    names = {
        "extra_flags": tuple(without_paths(judged.extra_flags)),
        "buckets": judged.buckets and Path(judged.buckets).name,
    }
    changes = {
        "verification": judged.model_copy(update=names),
        "recipe": recipe,
        "source": manifest.source.model_copy(update={"model": public_name(manifest)}),
        "launch": manifest.launch.model_copy(update={"rank_files": False}),
    }
    return manifest.model_copy(update=changes)
