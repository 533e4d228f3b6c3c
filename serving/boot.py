"""Start vLLM. On Gaudi that takes cards which no other run has, and the graphs compiled by earlier boots."""

import re
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from kiln.core.choices import Backend
from kiln.core.disk.files import atomic_file, fingerprint
from kiln.core.host.card_locks import MODULE_VARIABLE, Lease, check_taken, lease_cards, likely_modules
from kiln.core.host.hl_smi import VISIBLE_VARIABLE
from kiln.serving.backends import BACKENDS
from kiln.serving.flags import count_cards
from kiln.serving.gaudi.add_on import MODULES_VARIABLE
from kiln.serving.gaudi.compile_cache import with_compile_cache, with_local_graphs
from kiln.serving.gaudi.fork_settings import with_fork_settings
from kiln.serving.process.server import Launch, Server
from kiln.serving.process.site import with_site

_GLOB = re.compile(r"[*?\[\]]")


def resolve_launch(launch: Launch, backend: Backend, cache: Path, weights: str, lease: Lease | None = None) -> Launch:
    """Add what depends on this host: links, cards and the compile cache. Without a lease, the cards are a guess."""
    launch = with_site(_with_plain_path(launch, cache / "links"), cache)
    if not BACKENDS[backend].on_cards:
        return launch
    modules = lease.modules if lease else likely_modules(count_cards(launch.command))
    listed = ",".join(map(str, modules))
    # The bridge takes the card that MODULE_VARIABLE names. With several, Kiln's add-on sets it in each worker.
    cards = {VISIBLE_VARIABLE: listed, MODULES_VARIABLE: listed, MODULE_VARIABLE: listed if len(modules) == 1 else None}
    launch = replace(launch, env={**launch.env, **cards})
    return with_fork_settings(with_compile_cache(launch, cache / "graphs", weights), cache)


def boot_vllm(
    name: str, launch: Launch, backend: Backend, cache: Path, weights: str, log: Path | None, *, lasting: bool = False
) -> Server:
    """Start the server. Its guard takes over the cards' locks, so they last exactly as long as it does."""
    if not BACKENDS[backend].on_cards:
        return Server(name, resolve_launch(launch, backend, cache, weights), log)
    with lease_cards(count_cards(launch.command), lasting=lasting) as lease:
        launch = resolve_launch(launch, backend, cache, weights, lease)
        launch = replace(launch, check_boot=partial(check_taken, lease.modules))
        if launch.ready_marker:
            (graphs := launch.ready_marker.with_suffix("")).mkdir(parents=True, exist_ok=True)
            graphs.touch()  # pruning goes by the last use
            launch = replace(launch, reads=(*launch.reads, graphs))
        return Server(name, with_local_graphs(launch), log, lease.descriptors)


def _with_plain_path(launch: Launch, links: Path) -> Launch:
    """Put a link under `links` in place of a folder that vLLM would misread: it finds weights by a glob."""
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
