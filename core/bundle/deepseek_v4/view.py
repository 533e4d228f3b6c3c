"""Give the fork a view of a V4.1 bundle: a folder of links that it can write to, and whose paths hold on this host.

The view also remembers that the bundle's hashes were checked, for Kiln and for the fork.
"""

import logging
from pathlib import Path
from typing import Any

from kiln.core.bundle.manifest import (
    CARD,
    FORK_NOTES,
    MANIFEST,
    Manifest,
    damaged_files,
    describe_problems,
    read_manifest,
)
from kiln.core.checkpoint.deepseek.prepared import ENGRAM_FILE, PREPARED, SIDECARS
from kiln.core.checkpoint.files import read_json_object
from kiln.core.disk.cache import cache_entry
from kiln.core.disk.files import atomic_folder, file_sha256, fingerprint, write_json
from kiln.core.errors import KilnError

log = logging.getLogger(__name__)


def view_of(bundle: Path, cache: Path, *, check_files: bool) -> Path:
    """The bundle's view. With `check_files`, every file is hashed, unless none has changed since that was done."""
    bundle = bundle.resolve()
    manifest, stamps = read_manifest(bundle), _stamps(bundle)
    key = (str(bundle), manifest.files, manifest.checksum == manifest.own_checksum(), stamps)
    entry = cache_entry(cache, "views", fingerprint("checked", *key))
    if not (check_files or entry.folder.is_dir()):
        entry = cache_entry(cache, "views", fingerprint("unchecked", *key))
    with entry.locked():
        if not entry.folder.is_dir():
            if check_files:
                _check_hashes(bundle, manifest, stamps)
            with atomic_folder(entry.folder) as view:
                for name in (MANIFEST, *manifest.files.keys() & stamps.keys()):
                    (view / name).parent.mkdir(parents=True, exist_ok=True)
                    (view / name).symlink_to(bundle / name)
                _describe_files(bundle, view / PREPARED, manifest.files if check_files else {}, stamps)
        entry.folder.touch()  # pruning goes by the last use
    return entry.folder


def _stamps(bundle: Path) -> dict[str, dict[str, int]]:
    """What changes with each file. Any write moves ctime, which no tool can set back as it can mtime."""
    stats = {path.relative_to(bundle).as_posix(): path.stat() for path in bundle.rglob("*") if path.is_file()}
    return {
        name: {"inode": stat.st_ino, "mtime_ns": stat.st_mtime_ns, "bytes": stat.st_size, "ctime_ns": stat.st_ctime_ns}
        for name, stat in stats.items()
        if name not in (MANIFEST, CARD, *FORK_NOTES)  # a verdict or an edited card changes no weight
    }


def _check_hashes(bundle: Path, manifest: Manifest, stamps: dict[str, dict[str, int]]) -> None:
    gigabytes = sum(stamp["bytes"] for stamp in stamps.values()) / 1e9
    log.info("Hashing %.1f GB in %s. Later starts skip this while its files stay as they are.", gigabytes, bundle)
    if problems := damaged_files(bundle, manifest, served_only=True):
        raise KilnError(describe_problems(bundle, problems))


def _describe_files(bundle: Path, prepared: Path, checked: dict[str, str], stamps: dict[str, dict[str, int]]) -> None:
    """Replace the links that say where the tables lie, and mark the files whose hashes are in `checked`.

    The fork's manifest holds the hashes of the tables' JSON files, and each sidecar that of the manifest.
    """

    def identity(record: dict[str, Any]) -> dict[str, int]:
        """The fork hashes a file unless it has this inode, time and size."""
        if checked.get(name := f"{PREPARED}/{record['file']}") != record["sha256"]:
            return {}
        return {key: stamps[name][key] for key in ("inode", "mtime_ns", "bytes")}

    manifest, tables = read_json_object(prepared / MANIFEST), {"file": str(bundle / PREPARED / ENGRAM_FILE)}
    for record in manifest["rank_files"].values():
        record |= identity(record)
    if (record := manifest["engram_file"]) and (known := identity(record)):
        write_json(prepared / f"{ENGRAM_FILE}.host-identity.json", tables | known | {"sha256": record["sha256"]})
    for record in manifest["engram_host_shards"].values():
        shard = read_json_object(path := prepared / Path(record["file"]).name)
        shard["tables"] = {name: table | tables for name, table in shard["tables"].items()}
        write_json(path, shard)
        record["sha256"] = file_sha256(path)
    write_json(prepared / MANIFEST, manifest)
    for path in (prepared / SIDECARS).glob(f"*/{MANIFEST}"):
        write_json(path, read_json_object(path) | {"source_manifest_sha256": file_sha256(prepared / MANIFEST)})
