"""Stage `benchmark`: serve the original and then the candidate with vLLM, and ask both the same over HTTP."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import psutil

from kiln.core.calibration.datasets.samples import Samples
from kiln.core.checkpoint.ledger import Ledger
from kiln.core.errors import KilnError
from kiln.core.evaluation.client import Completions
from kiln.core.evaluation.quality import Quality, Scores, compare, score
from kiln.core.evaluation.speed import Speed, measure_speed
from kiln.core.files import write_json
from kiln.core.quantization.weights import write_widened
from kiln.serving.launch import Deployment, build_launch, cache_bytes_for
from kiln.serving.server import Server, claim_port
from kiln.tasks.cache import Entry, input_key
from kiln.tasks.checkpoint import Model
from kiln.tasks.dataset import Datasets
from kiln.tasks.plan import Plan
from kiln.tasks.prepare import Bundle
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage

RESULTS_FILE = "results.json"
LOG_FILE = "server.log"
SERVER_OVERHEAD_BYTES = 3 << 30


@dataclass(frozen=True)
class Figures:
    quality: Quality
    original: Speed
    candidate: Speed


class Contestant:
    """One model's server and results. The server starts only if the results are not cached."""

    def __init__(self, role: str, plan: Plan, samples: Samples, folder: Path, fingerprint: str) -> None:
        assert plan.engine, "a plan that serves has an engine"
        run, serving, workload = current_run(), plan.recipe.serving, plan.recipe.benchmark
        self.role, self._plan, self._samples = role, plan, samples
        self._server: Server | None = None
        is_candidate = role == "candidate"
        length = max(workload.max_tokens + 1, workload.prompt_tokens + workload.output_tokens)
        self._port = serving.port if is_candidate else None
        self._deployment = Deployment(
            folder=folder,
            name=role,
            target=plan.scheme.target,
            prepared=is_candidate,
            kv_cache=plan.scheme.kv_cache if is_candidate else "bf16",
            tp=serving.tp,
            pp=serving.pp,
            expert_parallel=serving.expert_parallel,
            rank_files=is_candidate and serving.rank_files,
            max_model_len=length,
            cpu_cache_bytes=cache_bytes_for(plan.architecture, length, workload.concurrency),
        )
        asked = workload.model_dump(include={"prompt_tokens", "output_tokens", "requests", "concurrency"})
        layout = [
            serving.tp,
            serving.pp,
            serving.expert_parallel,
            is_candidate and [plan.scheme.target, serving.rank_files],
        ]
        key = input_key(fingerprint, samples.fingerprint(), asked, layout, asdict(plan.engine))
        self.entry: Entry = run.entry("benchmark", key)

    def boot(self) -> Server:
        """Returns at once. The run stops the server at its end, if nothing has before."""
        if self._server is None:
            run = current_run()
            launch = build_launch(self._deployment, self._plan.backend, claim_port(self._port))
            launch = replace(launch, env={**launch.env, "VLLM_API_KEY": None})  # that is for the user's own servers
            server = Server(f"vLLM with the {self.role}", launch, run.logs / f"{self.role}.log")
            self._server = run.resources.enter_context(server)
        return self._server

    def results(self) -> tuple[Scores, Speed]:
        run = current_run()
        run.cached &= self.entry.ensure(self._benchmark)
        if self._server:  # booted early, and then another run supplied the results
            self._server.stop()
        run.tracker.artifact(self.entry.folder / LOG_FILE, f"servers/{self.role}")
        stored = json.loads((self.entry.folder / RESULTS_FILE).read_bytes())
        return Scores(**stored["scores"]), Speed(**stored["speed"])

    def _benchmark(self, folder: Path) -> None:
        def progress(done: int, total: int, unit: str) -> None:
            current_run().progress(done, total, f"{unit} ({self.role})")

        with self._serving() as server, closing(Completions(server.launch.url, self.role)) as client:
            scores = score(client, self._samples.tokens, progress)
            speed = measure_speed(client, self._samples.tokens, self._plan.recipe.benchmark, progress)
        write_json(folder / RESULTS_FILE, {"scores": asdict(scores), "speed": asdict(speed)})
        (folder / LOG_FILE).write_bytes(server.log.read_bytes() if server.log else b"")

    @contextmanager
    def _serving(self) -> Iterator[Server]:
        run, server = current_run(), self.boot()
        try:
            with server:
                run.progress(0, 0, f"starting {server.name}")
                server.wait_until_ready(self._plan.recipe.serving.boot_timeout_s)
                try:
                    yield server
                except KilnError as error:
                    raise KilnError(f"{server.name}: {error}{server.cause()}") from None
        except BaseException:
            if server.log:
                run.tracker.artifact(server.log, f"servers/{self.role}")
            raise


def enter_original(plan: Plan, model: Model, datasets: Datasets) -> Contestant | None:
    """Boots the original's server now, to load while other stages work, if that takes nothing they need."""
    if datasets.evaluation is None:
        return None
    checkpoint, serving = model.checkpoint, plan.recipe.serving
    folder = _widened_copy(model) if checkpoint.is_fp8 and plan.backend == "cpu" else checkpoint.folder
    original = Contestant("original", plan, datasets.evaluation, folder, model.weights_key)
    weights = sum((checkpoint.folder / name).stat().st_size for name in checkpoint.tensors.files)
    has_room = psutil.virtual_memory().available > 2 * (weights + serving.tp * serving.pp * SERVER_OVERHEAD_BYTES)
    if plan.backend == "cpu" and has_room and not original.entry.is_whole():  # on Gaudi, measuring needs a card
        original.boot()
    return original


def _widened_copy(model: Model) -> Path:
    """The CPU backend serves only one of the FP8 formats, so there an FP8 source competes as the BF16 it stands for."""

    def build(folder: Path) -> None:
        ledger = Ledger(folder, "")
        write_widened(model.checkpoint, ledger, run.progress)
        ledger.close()

    run = current_run()
    entry = run.entry("widened", input_key(model.digests))
    entry.ensure(build)
    return entry.folder


@stage("benchmark")
def serve_and_benchmark(plan: Plan, datasets: Datasets, original: Contestant, bundle: Bundle) -> Figures:
    """One server at a time: they would compete for cores, or for cards."""
    assert datasets.evaluation and plan.engine, "a plan that serves has both"
    run = current_run()
    run.cached = True
    run.tracker.tags(
        {"kiln.backend": plan.backend, "kiln.engine": plan.engine.software, "kiln.hardware": plan.engine.hardware}
    )
    original_scores, original_speed = original.results()
    candidate = Contestant("candidate", plan, datasets.evaluation, bundle.folder, bundle.manifest.model_fingerprint)
    candidate_scores, candidate_speed = candidate.results()

    figures = Figures(compare(original_scores, candidate_scores), original_speed, candidate_speed)
    metrics = {f"quality/{name}": value for name, value in asdict(figures.quality).items()}
    for role, speed in (("original", original_speed), ("candidate", candidate_speed)):
        # The backend is in the name, so that no chart can show a CPU's figure as a Gaudi's.
        metrics |= {f"speed_{plan.backend}/{role}_{name}": value for name, value in asdict(speed).items()}
    run.tracker.metrics(metrics)
    return figures
