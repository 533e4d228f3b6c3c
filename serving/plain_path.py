"""vLLM finds a model's weights by a glob of its path, so it cannot be given a path with such characters."""

import re
import tempfile
from dataclasses import replace
from pathlib import Path

from kiln.core.disk.files import atomic_file, fingerprint
from kiln.serving.process.server import Launch

_GLOB = re.compile(r"[*?\[\]]")


def with_plain_path(launch: Launch, links: Path) -> Launch:
    """With a link under `links` in place of a folder that vLLM would misread."""
    at = launch.command.index("--host") - 1
    if not _GLOB.search(model := launch.command[at]):
        return launch
    # KILN_HOME may be the very folder whose name is at fault.
    folder = (
        Path(tempfile.mkdtemp(prefix="kiln-link-")) if _GLOB.search(str(links)) else links / fingerprint(model)[:32]
    )
    with atomic_file(link := folder / _GLOB.sub("_", Path(model).name)) as scratch:
        scratch.symlink_to(Path(model).absolute())
    command = [*launch.command[:at], str(link), *launch.command[at + 1 :]]
    return replace(launch, command=command, reads=(*launch.reads, folder))
