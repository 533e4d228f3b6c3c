"""Start vLLM. On Gaudi that takes cards which no other run has, and the graphs compiled by earlier boots."""

from dataclasses import replace
from pathlib import Path

from kiln.core.choices import Backend
from kiln.core.host.card_locks import Lease, lease_cards, likely_modules
from kiln.core.host.hl_smi import VISIBLE_VARIABLE
from kiln.serving.backends import BACKENDS
from kiln.serving.flags import count_cards
from kiln.serving.gaudi.compile_cache import with_compile_cache
from kiln.serving.plain_path import with_plain_path
from kiln.serving.process.server import Launch, Server


def settle_launch(launch: Launch, backend: Backend, cache: Path, weights: str, lease: Lease | None = None) -> Launch:
    """With what depends on this host. Without a lease it takes no card, and so serves a dry run."""
    launch = with_plain_path(launch, cache / "links")
    if not BACKENDS[backend].on_cards:
        return launch
    modules = lease.modules if lease else likely_modules(count_cards(launch.command))
    launch = replace(launch, env={**launch.env, VISIBLE_VARIABLE: ",".join(map(str, modules))})
    return with_compile_cache(launch, cache / "graphs", weights)


def boot_vllm(
    name: str, launch: Launch, backend: Backend, cache: Path, weights: str, log: Path | None, *, lasting: bool = False
) -> Server:
    """The locks pass to the server's guard, so the cards stay locked for exactly as long as they are in use."""
    if not BACKENDS[backend].on_cards:
        return Server(name, settle_launch(launch, backend, cache, weights), log)
    with lease_cards(count_cards(launch.command), lasting=lasting) as lease:
        launch = settle_launch(launch, backend, cache, weights, lease)
        if launch.ready_marker:
            (graphs := launch.ready_marker.with_suffix("")).mkdir(parents=True, exist_ok=True)
            graphs.touch()  # pruning goes by the last use
            launch = replace(launch, reads=(*launch.reads, graphs))
        return Server(name, launch, log, lease.descriptors)
