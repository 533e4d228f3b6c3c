"""The files of an export, and writing them over an earlier one."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from kiln.core.checkpoint.files import read_json_object
from kiln.core.disk.files import atomic_file, fingerprint
from kiln.core.disk.formats import check_format_version
from kiln.core.errors import InputError
from kiln.core.numerics.devices import DEVICES
from kiln.core.table import as_text
from kiln.serving.backends import BACKENDS
from kiln.serving.export.compose import compose_file
from kiln.serving.export.kubernetes import kubernetes_objects
from kiln.serving.export.release import HUGE_PAGES_MIB, Exported
from kiln.serving.export.script import SCRIPT, render, script_files

FORMAT_VERSION = 1
INDEX, MARK = "export.json", "kiln_export_version"
NO_IMAGE = "registry.invalid/vllm-gaudi:set-this"


class _Dumper(yaml.SafeDumper):
    """Scripts stay readable, and nothing is written as an alias."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def export_files(
    release: Exported,
    hashes: Mapping[str, str],
    notes: Sequence[str],
    *,
    image: str | None,
    weights: str | None,
    bucket: str | None,
) -> dict[str, str]:
    """By their names. `weights` is their folder within the export, and `bucket` their s3:// prefix."""
    files, has_containers = script_files(release, hashes, weights), BACKENDS[release.backend].on_cards
    if has_containers:
        content = fingerprint(files)[:8]
        objects = kubernetes_objects(release, files, image or NO_IMAGE, bucket)
        files["kubernetes.yaml"] = yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=200)
        files["compose.yaml"] = yaml.dump(
            compose_file(release, content, image, weights), None, _Dumper, sort_keys=False, width=200
        )
    judged = release.manifest.judged
    files["README.md"] = render(
        "README.md.jinja",
        release=release,
        judged=judged,
        name=as_text(release.name),
        engine=as_text(judged.engine),
        device=DEVICES[release.manifest.target].label,
        notes=[*map(as_text, notes)],
        image=image,
        weights=weights and as_text(weights),
        bucket=bucket and as_text(bucket),
        has_containers=has_containers,
        huge_pages=f"{release.for_its_cards(HUGE_PAGES_MIB, 2):,}",
    )
    hashes = {name: _hash(text.encode()) for name, text in sorted(files.items())}
    index = {MARK: FORMAT_VERSION, "name": release.name, "version": release.version, "image": image, "files": hashes}
    return files | {INDEX: json.dumps(index, indent=2) + "\n"}


@dataclass(frozen=True)
class Earlier:
    """The export that a folder holds."""

    image: str | None = None
    files: dict[str, str] = field(default_factory=dict)  # name -> sha256


def earlier_export(folder: Path, weights: Path | None) -> Earlier:
    """A folder with anything else, but for the weights, is refused."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to write into.")
    if (folder / INDEX).is_file() and MARK in (index := read_json_object(folder / INDEX)):
        check_format_version(index[MARK], FORMAT_VERSION, folder / INDEX)
        with suppress(ValidationError):
            found = TypeAdapter(Earlier).validate_python(index)
            if all((folder / name).resolve().is_relative_to(folder) for name in found.files):
                return found
    if others := [path.name for path in folder.glob("[!.]*") if not (weights and weights.is_relative_to(path))]:
        raise InputError(f"{folder} holds {min(others)}, and is not an export. Choose a new or empty folder.")
    return Earlier()


def check_unedited(folder: Path, files: Mapping[str, str], earlier: Earlier) -> None:
    for name in (name for name in sorted({*files, *earlier.files} - {INDEX}) if (folder / name).exists()):
        if _hash((folder / name).read_bytes()) not in (earlier.files.get(name), _hash(files.get(name, "").encode())):
            raise InputError(
                f"{folder / name} has been edited, and would be lost. Move it away, or export to a new folder. "
                "Changes of your own last if you keep them in a Kustomize patch or in compose.override.yaml."
            )


def write_files(folder: Path, files: Mapping[str, str], earlier: Earlier) -> None:
    """So that one that was cut short can be written again, the index is first in a new folder, and otherwise last."""
    for path in (folder / name for name in earlier.files if name not in files):
        path.unlink(missing_ok=True)
        with suppress(OSError):
            for parent in (parent for parent in path.parents if parent.is_relative_to(folder)):
                parent.rmdir()  # or Python would take an empty folder for a package
    for name in sorted(files, key=INDEX.__eq__ if earlier.files else INDEX.__ne__):
        with atomic_file(folder / name) as scratch:
            scratch.write_text(files[name], encoding="utf-8")
            scratch.chmod(0o755 if name == SCRIPT else 0o644)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
