"""Code that only one server may import: a folder in the cache, which its PYTHONPATH names."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from kiln.core.disk.cache import cache_entry
from kiln.core.disk.files import atomic_folder, fingerprint
from kiln.serving.process.server import Launch


def with_site(launch: Launch, cache: Path) -> Launch:
    """Write the launch's `site`, unless that has been done, and put it first on the server's path."""
    if not launch.site:
        return launch
    entry = cache_entry(cache, "sites", fingerprint(dict(launch.site)))
    with entry.locked():
        if not _holds(entry.folder, launch.site):
            with atomic_folder(entry.folder) as scratch:
                for name, text in launch.site.items():
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / name).write_text(text, encoding="utf-8")
        entry.folder.touch()  # pruning goes by the last use
    path = os.pathsep.join(filter(None, [str(entry.folder), os.environ.get("PYTHONPATH")]))
    return replace(launch, env={**launch.env, "PYTHONPATH": path}, reads=(*launch.reads, entry.folder))


def _holds(folder: Path, files: Mapping[str, str]) -> bool:
    return all((folder / name).is_file() and (folder / name).read_bytes() == files[name].encode() for name in files)
