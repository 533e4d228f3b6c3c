"""Write what a serving team needs for a version in the registry."""

from __future__ import annotations

import re
import shlex
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from pydantic import ValidationError

from kiln.api.releasing import StrPath
from kiln.api.session import begin, callers_mlflow
from kiln.core.choices import ExportBackend
from kiln.core.disk.home import Home
from kiln.core.disk.in_use import held_in_use
from kiln.core.disk.s3 import S3, check_address
from kiln.core.errors import InputError
from kiln.core.recipe import LICENCE_PATTERN, Serving
from kiln.serving.options import ServeOptions
from kiln.tasks.runtime.listener import LISTENER

if TYPE_CHECKING:
    from kiln.core.bundle.manifest import Manifest
    from kiln.serving.export.release import Exported

_IMAGE = re.compile(r"[\w][\w.:/@-]{0,400}")


@dataclass(frozen=True)
class Export:
    name: str
    version: int
    folder: Path
    files: list[str]
    weights: str | None  # where they were copied to
    cards: int
    verdict: str | None
    notes: list[str]


def export(
    model: str,
    output: StrPath,
    *,
    weights: StrPath | None = None,
    image: str | None = None,
    license: str | None = None,
    backend: ExportBackend = "hpu",
    buckets: StrPath | None = None,
    extra_flags: Sequence[str] = (),
) -> Export:
    """Write a script, a compose file and Kubernetes files for `models:/NAME@champion`, as `kiln export` does.

    `weights` is a folder or an s3:// prefix for a verified copy of them. `extra_flags` replace those that were judged.
    """
    folder, home, place = Path(output).expanduser().resolve(), begin(), None if weights is None else fspath(weights)
    _check_words(model, place, image, license, backend)
    bucket = place if place and place.startswith(S3) else None
    beside = Path(place).expanduser().resolve() if place and not bucket else None
    with callers_mlflow(), ExitStack() as held:
        from kiln.core.bundle.shares import count_shares
        from kiln.serving.export.card import published_card
        from kiln.serving.export.files import check_unedited, earlier_export, export_files, write_files
        from kiln.serving.export.weights import check_destination, copy_to_bucket, copy_to_folder, publishable

        earlier, progress = earlier_export(folder, beside), LISTENER.get().progress
        if beside:
            _check_apart(folder, beside, home)
            check_destination(beside)
        bundle, release, verdict, notes = _find_release(held, home, model, backend, buckets, extra_flags)
        # The other notes may name people and hosts, so they go to the terminal alone.
        public = _for_its_keepers(release, extra_flags)
        notes += public
        if place and not (license or "license" in release.manifest.source.card):
            notes.append("Its source's card names no licence. Give --license before you publish the weights.")
        card = published_card(release, count_shares(bundle), license)
        copy = held.enter_context(publishable(bundle, release.manifest, card))
        inside = beside.relative_to(folder).as_posix() if beside and beside.is_relative_to(folder) else None
        files = export_files(release, copy.served, public, image=image or earlier.image, weights=inside, bucket=bucket)
        check_unedited(folder, files, earlier)
        if bucket:
            copy_to_bucket(copy, bucket, progress)
        elif beside:
            copy_to_folder(copy, beside, progress)
        write_files(folder, files, earlier)
    copied = bucket or (str(beside) if beside else None)
    return Export(release.name, release.version, folder, sorted(files), copied, release.cards, verdict, notes)


def _check_words(model: str, weights: str | None, image: str | None, licence: str | None, backend: str) -> None:
    if not model.startswith("models:/"):
        raise InputError("Only a version in the registry is exported. Write models:/NAME@champion or models:/NAME/3.")
    if weights is not None and weights.startswith(S3):
        check_address(weights)
    elif weights is not None and (not weights or "://" in weights):
        raise InputError("--weights takes a folder or an s3:// prefix.")
    if image is not None and not _IMAGE.fullmatch(image):
        raise InputError("--image is not the name of an image. Write one such as example.com/vllm-gaudi:0.26.0.")
    if licence is not None and not re.fullmatch(LICENCE_PATTERN, licence):
        raise InputError("--license takes one of the hub's identifiers, such as apache-2.0 or other.")
    if backend not in get_args(ExportBackend):
        raise InputError(f"An export is for the backend {' or '.join(get_args(ExportBackend))}.")


def _check_apart(folder: Path, weights: Path, home: Home) -> None:
    if folder.is_relative_to(weights) or weights.is_relative_to(folder / "site"):
        raise InputError(f"The weights need a folder of their own. Give one such as {folder / 'weights'}.")
    if any(weights.is_relative_to(own) for own in (home.mlflow, home.bundles, home.cache)):
        raise InputError(f"{weights} is one of Kiln's own folders. Give --weights a folder outside KILN_HOME.")


def _find_release(
    held: ExitStack, home: Home, model: str, backend: ExportBackend, buckets: StrPath | None, flags: Sequence[str]
) -> tuple[Path, Exported, str | None, list[str]]:
    """The version's folder, its launch, its verdict, and notes on its standing."""
    from kiln.core.bundle.manifest import read_manifest
    from kiln.serving.choice import choose
    from kiln.serving.engine_python import another_host
    from kiln.serving.export.release import export_launch, judging_plugin
    from kiln.tasks.registry.standing import find_standing
    from kiln.tasks.registry.stored_bundle import fetch_version
    from kiln.tasks.registry.versions import resolve_version
    from kiln.tasks.runtime.tracking import mlflow_client

    version = resolve_version(client := mlflow_client(home), model)
    LISTENER.get().progress(0, 0, f"checking version {version.version}")
    held.enter_context(held_in_use(bundle := fetch_version(home, version)))
    standing = find_standing(bundle, manifest := read_manifest(bundle), version.tags, allow_failed=True)
    if standing.verdict not in ("pass", "approved"):
        address = f"models:/{version.name}/{version.version}"
        raise InputError(f"{address} has neither passed nor been approved. `kiln history {version.name}` says why.")
    judged = manifest.judged
    if judged.buckets and not buckets:
        buckets = _judged_buckets(client, version, Path(held.enter_context(tempfile.TemporaryDirectory())))
    given = {"model": model, "backend": backend, "buckets": buckets, "extra_flags": _flags(manifest, flags)}
    unset = dict.fromkeys(ServeOptions.model_fields) | {"route": "prepared", "boot_timeout": 1}
    options = ServeOptions.model_validate(unset | {"allow_failed": False, "allow_untuned": False} | given)
    # Only cards can show that the plugin's FP8 cache is sound on them.
    if judged.kv_cache == "fp8" and judged.backend in ("hpu", backend):
        options = options.model_copy(update={"kv_cache": "fp8"})
    with another_host(judging_plugin(manifest)):
        choice = choose(options, backend, version.name, bundle, home, dry_run=False)
    release = export_launch(choice.deployment, int(version.version), manifest, backend)
    return bundle, release, standing.verdict, [*standing.notes, *choice.notes]


def _for_its_keepers(release: Exported, flags: Sequence[str]) -> list[str]:
    from kiln.serving.flags import without_paths

    manifest, notes = release.manifest, []
    if release.kv_cache != (manifest.judged.kv_cache or manifest.launch.kv_cache):
        notes.append("It gets a BF16 cache, since an FP8 one can corrupt batches on Gaudi 2 before vllm-gaudi 0.33.")
    if without_paths(flags) != list(flags):
        notes.append("If a flag in serve.sh names a file, mount that file into the container yourself.")
    return notes


def _flags(manifest: Manifest, given: Sequence[str]) -> list[str]:
    """The judged flags, unless one needs a person: a flag can run code, and a path was of another machine."""
    from kiln.serving.flags import DECIDING_FLAGS, risky_flags, without_paths

    judged = without_paths(manifest.judged.extra_flags)
    if given:
        try:
            return list(Serving(extra_flags=tuple(given)).extra_flags)
        except ValidationError as error:
            raise InputError(f"The flags after -- cannot be exported: {error.errors()[0]['msg']}.") from None
    risky = [flag for flag in risky_flags(judged) if flag not in DECIDING_FLAGS or flag == "--hf-overrides"]
    if risky or any(word.endswith("PATH") for word in judged):
        raise InputError(
            "It was judged with flags that may run code or name a file. If you trust them, add them, with any PATH as "
            f"it is on the serving host: -- {shlex.join(judged)}"
        )
    return judged


def _judged_buckets(client: Any, version: Any, scratch: Path) -> Path:
    from mlflow.exceptions import MlflowException

    try:
        return Path(client.download_artifacts(version.run_id, "buckets/buckets.txt", str(scratch)))
    except (MlflowException, OSError):
        raise InputError(
            "It was judged with a bucket file that its run does not hold. Give it with --buckets."
        ) from None
