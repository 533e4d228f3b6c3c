"""Let a V4.1 bundle that has moved find its Engram tables, which the fork looks up by absolute path."""

import os
from pathlib import Path

from kiln.core.bundle.deepseek_v4.engram_files import tables_lie_at
from kiln.core.bundle.manifest import MANIFEST, read_manifest
from kiln.core.checkpoint.deepseek.prepared import ENGRAM_FILE, PREPARED, SIDECARS
from kiln.core.checkpoint.source import read_json_object
from kiln.core.disk.files import atomic_folder, file_sha256, fingerprint, write_json


def as_if_written_here(bundle: Path, views: Path) -> Path:
    """The bundle itself if its paths hold. Otherwise a folder of links under `views`, in which they do."""
    bundle = bundle.resolve()
    if tables_lie_at(bundle, bundle):
        return bundle
    files = read_manifest(bundle).files
    view = views / fingerprint(str(bundle), files)[:32]
    if not view.is_dir():
        with atomic_folder(view) as scratch:
            for name in (MANIFEST, *files):
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).symlink_to(bundle / name)
            _point_at(bundle / PREPARED / ENGRAM_FILE, scratch / PREPARED)
    os.utime(view)  # pruning goes by the last use
    return view


def _point_at(tables: Path, prepared: Path) -> None:
    """Replace the links that name the tables' place. The manifest hashes the shards, and the sidecars the manifest."""
    manifest = read_json_object(prepared / MANIFEST)
    for record in manifest["engram_host_shards"].values():
        shard = read_json_object(path := prepared / Path(record["file"]).name)
        shard["tables"] = {name: table | {"file": str(tables)} for name, table in shard["tables"].items()}
        write_json(path, shard)
        record["sha256"] = file_sha256(path)
    write_json(prepared / MANIFEST, manifest)
    for path in (prepared / SIDECARS).glob(f"*/{MANIFEST}"):
        write_json(path, read_json_object(path) | {"source_manifest_sha256": file_sha256(prepared / MANIFEST)})
