"""Serve a model with vLLM. Heavy libraries are imported only once the options have been checked."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kiln.api.session import begin
from kiln.core.choices import Backend, KvCache, Route, ServingChoice, Target
from kiln.core.disk.home import Home
from kiln.core.disk.in_use import held_in_use
from kiln.core.errors import InputError
from kiln.serving.environment import log_only_where_asked
from kiln.serving.flags import count_cards
from kiln.serving.options import ServeOptions, parse_options
from kiln.serving.process.ports import claim_port, release_port
from kiln.serving.process.server import Launch, Server

if TYPE_CHECKING:
    from kiln.tasks.registry.standing import Standing

log = logging.getLogger(__name__)


@contextmanager
def serve(
    model: str | Path,
    *,
    backend: ServingChoice = "auto",
    port: int | None = None,
    tp: int | None = None,
    pp: int | None = None,
    dp: int | None = None,
    expert_parallel: bool | None = None,
    max_model_len: int | None = None,
    kv_cache: KvCache | None = None,
    route: Route = "prepared",
    allow_failed: bool = False,
    allow_untuned: bool = False,
    original: str | Path | None = None,
    quant_config: str | Path | None = None,
    buckets: str | Path | None = None,
    boot_timeout: float = 900,
    extra_flags: Sequence[str] = (),
) -> Iterator[str]:
    """Serve a bundle, a checkpoint or `models:/NAME@champion`, and yield its URL, as in `http://127.0.0.1:41234`.

    Point an OpenAI client at that URL plus `/v1`, and name the model as it is given here, or by NAME if it is from
    the registry. The server stops when the block ends. Its log is kept under KILN_HOME/logs.

    The options are the flags of `kiln serve`, but the port is by default any that is free. `extra_flags` go to vLLM.
    """
    log_only_where_asked()
    with plan_server(parse_options(locals())) as planned:
        for note in (*planned.standing.notes, *planned.check_host()):
            log.warning("%s", note)
        (logs := planned.home.logs / f"serve-{time.strftime('%Y%m%d-%H%M%S')}-{planned.launch.port}").mkdir(
            exist_ok=True
        )
        with held_in_use(logs), planned.boot(logs / "server.log") as server:
            server.wait_until_ready(stall_s=planned.boot_timeout)
            yield planned.launch.url


@dataclass(frozen=True)
class PlannedServer:
    name: str  # what clients call the model
    backend: Backend
    target: Target | None  # the generation that the cards must have, if it matters
    launch: Launch
    weights: str  # their hash
    standing: Standing
    boot_timeout: float
    home: Home

    def launch_on_this_host(self) -> Launch:
        """What `boot` would run, without taking a card."""
        from kiln.serving.boot import resolve_launch

        return resolve_launch(self.launch, self.backend, self.home.cache, self.weights)

    def check_host(self) -> list[str]:
        """Raise if this host cannot serve it, and return warnings about what is installed."""
        from kiln.serving.backends import BACKENDS, find_engine

        find_engine(self.backend, self.target, count_cards(self.launch.command))
        return BACKENDS[self.backend].warnings()

    def boot(self, log_file: Path | None) -> Server:
        from kiln.serving.boot import boot_vllm

        return boot_vllm("vLLM", self.launch, self.backend, self.home.cache, self.weights, log_file, lasting=True)


@contextmanager
def plan_server(options: ServeOptions, *, dry_run: bool = False) -> Iterator[PlannedServer]:
    """Find the model and build its launch. Within the block its port is kept, and its files are safe from pruning."""
    home = begin()
    from kiln.core.bundle.manifest import is_bundle, read_manifest
    from kiln.serving.backends import BACKENDS, choose_backend
    from kiln.tasks.registry.standing import Standing, find_standing, for_the_original

    with ExitStack() as held:
        port = options.port or claim_port()
        if not dry_run:
            held.callback(release_port, claim_port(port))
        backend = choose_backend(options.backend)
        if (options.uses_inc or options.buckets) and not BACKENDS[backend].gaudi_plugin:
            raise InputError("INC and buckets need vllm-gaudi. Leave them out, or add --backend hpu or emulated.")
        name, version, folder, tags = _locate(options, home)
        held.enter_context(held_in_use(folder))
        standing = Standing()
        if is_bundle(folder):
            standing = find_standing(folder, read_manifest(folder), tags, allow_failed=options.allow_failed)

        from kiln.serving.choice import choose
        from kiln.serving.describe import weights_identity
        from kiln.serving.gaudi.add_on import FLAT_STATES_VARIABLE
        from kiln.serving.gaudi.flat_states import announced_as_mended
        from kiln.serving.launch import build_launch

        choice = choose(options, backend, name, folder, home, dry_run=dry_run)
        deployment = replace(choice.deployment, version=version)
        beside = (deployment.inc and deployment.inc.quant_config, deployment.buckets)
        for read in (deployment.folder, *(file.parent for file in beside if file)):
            held.enter_context(held_in_use(read))
        if choice.original_served:
            standing = for_the_original(standing, choice.original_served)
        standing = replace(standing, notes=(*standing.notes, *choice.notes))
        launch, weights = build_launch(deployment, backend, port), weights_identity(deployment)
        if launch.env.get(FLAT_STATES_VARIABLE) and not dry_run:
            held.enter_context(announced_as_mended(home, port))
        yield PlannedServer(name, backend, choice.target, launch, weights, standing, options.boot_timeout, home)


def _locate(options: ServeOptions, home: Home) -> tuple[str, int | None, Path, Mapping[str, str]]:
    """The name for clients, a version's number, the folder, and its tags. From the hub, no weights come yet."""
    from kiln.core.bundle.manifest import MANIFEST
    from kiln.core.checkpoint.source import locate_model

    model = options.model
    if not options.is_registered:
        files = ["config.json", MANIFEST, "inc/*"] if options.uses_inc else ["config.json", MANIFEST]
        return model, None, locate_model(model).download(files), {}

    from kiln.tasks.registry.stored_bundle import fetch_version
    from kiln.tasks.registry.versions import resolve_version
    from kiln.tasks.runtime.tracking import mlflow_client

    version = resolve_version(mlflow_client(home), model)
    if not (folder := fetch_version(home, version)).is_dir():
        raise InputError(f"The files of {model} are missing from {folder}. Release it again, or serve another version.")
    return version.name, int(version.version), folder, version.tags
