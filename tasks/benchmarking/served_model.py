"""A model that Kiln serves for a benchmark. Its server starts only when a result is not in the cache."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

import psutil

from kiln.core.bundle.deepseek_v4.view import view_of
from kiln.core.bundle.manifest import read_manifest
from kiln.core.checkpoint.deepseek.prepared import PREPARED
from kiln.core.data.samples import PicturedChat, Samples
from kiln.core.disk.cache import Entry, input_key
from kiln.core.disk.in_use import held_in_use
from kiln.core.disk.stored import load_results, save_results
from kiln.core.errors import KilnError
from kiln.core.evaluation.benchmarked import LiveModel
from kiln.core.evaluation.cases import Case, Mark, take_cases
from kiln.core.evaluation.client import ALL_LOGPROBS, Completions
from kiln.core.evaluation.continuations import Continuation
from kiln.core.evaluation.generation_defaults import chat_files_key
from kiln.core.evaluation.loads import case_tokens, headline_load, plan_loads
from kiln.core.evaluation.pictured import write_pictured
from kiln.core.evaluation.questions import Questions, write_replies
from kiln.core.evaluation.slowdown import SpeedRecord, time_machine
from kiln.core.evaluation.speed import Speed, Stopwatch, run_repeats, vocabulary_of
from kiln.core.evaluation.suite import Answers, Suite, ask, ask_under_load
from kiln.core.evaluation.task_scores import Tasks, TaskScores, score_tasks
from kiln.core.evaluation.teacher_forcing import Decoded, decode_along
from kiln.core.host.card_locks import card_use
from kiln.serving.backends import BACKENDS
from kiln.serving.boot import boot_vllm
from kiln.serving.deployment import Deployment
from kiln.serving.describe import cache_bytes_for, describe_bundle, resized
from kiln.serving.engine_python import installed_version
from kiln.serving.gaudi.buckets.bucket_file import DERIVE
from kiln.serving.launch import build_launch, with_sound_cache
from kiln.serving.plan import ServePlan
from kiln.serving.process.ports import claim_port
from kiln.serving.process.server import Server
from kiln.serving.process.server_log import may_quote_text
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

RESULTS_FILE = "results.json"
LOG_FILE = "server.log"
SERVER_OVERHEAD_BYTES = 3 << 30
SOURCE_ROLES = ("original", "reference")  # these serve the checkpoint, and the others a bundle
Result = TypeVar("Result")


class ServedModel(LiveModel):
    def __init__(
        self,
        run: TrackedRun,
        role: str,
        plan: ServePlan,
        samples: Samples,
        folder: Path,
        fingerprint: str,
        buckets: Path | None = None,
        label: str | None = None,
    ) -> None:
        """`role` is original, reference, candidate or champion. `fingerprint` is of the files that vLLM loads.

        `label` names its log, if the run has two in one role.
        """
        self.role, self.plan, self.samples, self.fingerprint, self.buckets = role, plan, samples, fingerprint, buckets
        self.run, self.label, self.engine, config = run, label or role, plan.engine, plan.timing
        self.on_cards = BACKENDS[plan.backend].on_cards
        # The original's speed is never judged, so one load will do.
        limit = plan.served_limit
        self.loads = [headline_load(config, limit)] if role in SOURCE_ROLES else plan_loads(config, limit)
        self.deployment = self._deploy(folder)
        self._chat_files = chat_files_key(self.deployment.folder)
        self.worked = False  # whether anything was measured, and not taken from the cache
        self._server: Server | None = None
        self._client: Completions | None = None

    @property
    def folder(self) -> Path:
        return self.deployment.folder

    @property
    def settings(self) -> dict[str, Any]:
        """How it is served, apart from what its own files decide."""
        names = {"tp", "pp", "dp", "expert_parallel", "max_num_seqs"}
        settings = self.plan.recipe.serving.model_dump(mode="json", include=names | {"extra_flags"})
        buckets = self.plan.recipe.serving.buckets
        buckets = self.buckets.name if self.buckets and buckets != DERIVE else buckets  # named for its content
        return settings | {"served_limit": self.plan.served_limit, "buckets": buckets}

    @property
    def has_cached_answers(self) -> bool:
        """Whether the first look at its samples needs no server."""

        def cached_replies(prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
            is_cached = self._entry("replies", [prompts, max_tokens]).is_whole()
            return self.write(prompts, max_tokens) if is_cached else [[] for _ in prompts]

        return self._entry("answers", self.questions(self.samples).suite(0, cached_replies).fingerprint()).is_whole()

    def like(self, role: str, folder: Path, fingerprint: str, plan: ServePlan | None = None) -> "ServedModel":
        """Another model, served and asked as this one is. The fork serves a V4 bundle as the checkpoint behind it."""
        if self.plan.judges_original:
            folder, fingerprint = self.deployment.folder, self.fingerprint
        return ServedModel(self.run, role, plan or self.plan, self.samples, folder, fingerprint, self.buckets)

    def questions(self, samples: Samples) -> Questions:
        return Questions(samples, self.plan.recipe.benchmark, self.plan.served_limit)

    def write(self, prompts: list[list[int]], max_tokens: int) -> list[list[int]]:
        def measure() -> list[list[int]]:
            with self.serving() as client:
                return write_replies(client, prompts, max_tokens, self.progress)

        if not any(replies := self.cached("replies", [prompts, max_tokens], list[list[int]], measure)):
            self._distrust("replies", [prompts, max_tokens])
        return replies

    def write_pictured(self, chats: list[PicturedChat], max_tokens: int) -> list[tuple[str, int]]:
        def measure() -> list[tuple[str, int]]:
            with self.serving() as client:
                return write_pictured(client, chats, max_tokens, self.progress)

        asked = [[chat.request for chat in chats], max_tokens]
        replies = self.cached("replies", asked, list[tuple[str, int]], measure)
        if not any(text for text, _ in replies):
            self._distrust("replies", asked)
        return replies

    def take(self, cases: Sequence[Case]) -> list[Mark]:
        max_tokens = case_tokens(self.plan.recipe.benchmark, self.plan.served_limit)

        def measure() -> list[Mark]:
            with self.serving() as client:
                return take_cases(client, cases, max_tokens, self.progress)

        return self.cached("cases", [[asdict(case) for case in cases], max_tokens], list[Mark], measure)

    def answer(self, suite: Suite) -> Answers:
        def measure() -> Answers:
            with self.serving() as client:
                return ask(client, suite, self.progress)

        answers = self.cached("answers", suite.fingerprint(), Answers, measure)
        lacks_images = suite.pictured and not answers.pictured
        if answers.lacks_logprobs or lacks_images or any(chat.refusal >= 500 for chat in answers.chats):
            self._distrust("answers", suite.fingerprint())
        return answers

    def continue_under_load(self, suite: Suite) -> list[Continuation]:
        concurrency = self.plan.recipe.benchmark.concurrency

        def measure() -> list[Continuation]:
            with self.serving() as client:
                return ask_under_load(client, suite, concurrency, self.progress)

        found = self.cached("under load", asked := [suite.fingerprint(), concurrency], list[Continuation], measure)
        if not any(one.likeliest for one in found):
            self._distrust("under load", asked)
        return found

    def follow(self, suite: Suite, paths: Sequence[Continuation], own: Answers) -> list[Decoded]:
        def measure() -> list[Decoded]:
            with self.serving() as client:
                return decode_along(client, suite.prompts, paths, own.continuations, suite.top, self.progress)

        return self.cached("followed", [suite.fingerprint(), [one.tokens for one in paths]], list[Decoded], measure)

    def solve(self, tasks: Tasks) -> TaskScores:
        def measure() -> TaskScores:
            limit, concurrency = self.plan.served_limit, self.plan.recipe.benchmark.concurrency
            with self.serving() as client:
                self.progress(0, 0, f"running {', '.join(tasks.names)}")
                return score_tasks(client, tasks, self.deployment.folder, limit, concurrency)

        return self.cached("tasks", [tasks.fingerprint(), installed_version("lm-eval")], TaskScores, measure)

    def time(self) -> SpeedRecord:
        """On a backend that is not timed, the record has no figure, and says that concurrent requests were served."""
        repeats = self.plan.timing.repeats
        asked = [[asdict(load) for load in self.loads], repeats, self.buckets and self.buckets.name]
        return self.cached("speed", asked, SpeedRecord, lambda: self._time(repeats))

    def _time(self, repeats: int) -> SpeedRecord:
        if BACKENDS[self.plan.backend].is_timed:
            return time_together([self], repeats)[0]
        load = headline_load(self.plan.timing, self.plan.served_limit)
        with self.serving() as client:
            Stopwatch(client, [load], vocabulary_of(self.samples.tokens)).time(replace(load, requests=load.concurrency))
        return SpeedRecord(self.engine.backend, self.engine.software, self.engine.hardware, self.settings, [])

    def headline(self, record: SpeedRecord) -> Speed | None:
        load = headline_load(self.plan.timing, self.plan.served_limit)
        return next((timed.speed for timed in record.timed if timed.load == load), None)

    def has_room(self) -> bool:
        cards = self.plan.recipe.serving.cards
        if self._server:
            return True
        if self.on_cards:
            return len(card_use().free) >= cards
        folders = self.deployment.folder, self.deployment.folder / PREPARED
        weights = sum(path.stat().st_size for folder in folders for path in folder.glob("*.safetensors"))
        return psutil.virtual_memory().available > 2 * (weights + cards * SERVER_OVERHEAD_BYTES)

    def boot(self) -> Server:
        """Start its server without waiting for it. The run stops it at its end, if nothing has before."""
        if self._server is None:
            run, port = self.run, self.plan.recipe.serving.port if self.role == "candidate" else None
            deployment = self.deployment
            if self.plan.launcher and deployment.prepared:
                deployment = replace(deployment, folder=view_of(deployment.folder, run.home.cache, check_files=True))
                run.resources.enter_context(held_in_use(deployment.folder))
            launch = build_launch(deployment, self.plan.backend, claim_port(port))
            launch = replace(launch, env={**launch.env, "VLLM_API_KEY": None})  # that is for the user's own servers
            name, log_file = f"vLLM with the {self.role}", run.logs / f"{self.label}.log"
            server = boot_vllm(name, launch, self.plan.backend, run.home.cache, self.fingerprint, log_file)
            self._server = run.resources.enter_context(server)
        return self._server

    def stop(self) -> None:
        """Stop its server, and send the log to MLflow."""
        server, self._server = self._server, None
        if self._client:
            self._client.close()
            self._client = None
        if server and server.log:
            server.stop()
            if self.buckets and server.output.unwarmed:
                log.warning(
                    "%s met %d shape(s) that its buckets had not warmed up.", server.name, server.output.unwarmed
                )
            self._record_log(server.log)

    def _record_log(self, path: Path) -> None:
        has_parser = "parser" in " ".join((*self.deployment.parser_flags, *self.deployment.extra_flags))
        (folder := path.with_suffix("")).mkdir(exist_ok=True)
        with path.open("rb") as lines, (folder / LOG_FILE).open("wb") as copy:
            copy.writelines(line for line in lines if not may_quote_text(line, has_parser))
        self.run.tracker.artifact(folder / LOG_FILE, f"servers/{self.label}")

    @contextmanager
    def serving(self) -> Iterator[Completions]:
        """A client, once the server answers. The server stays up afterwards, unless something fails."""
        run, server, self.worked = self.run, self.boot(), True
        try:
            if self._client is None:
                run.progress(0, 0, f"starting {server.name}")
                server.wait_until_ready(stall_s=self.plan.recipe.serving.boot_timeout_s, on_step=self._show_warm_up)
                self._client = Completions(server.launch.url, self.role)
                if self.plan.launcher:  # V4.1 refuses them, and no card has shown what such a request does to V4
                    self._client.withhold(ALL_LOGPROBS, "The fork is never asked for logprobs.")
            try:
                yield self._client
                server.check_own_port()  # before its answers are cached
            except KilnError as error:
                raise type(error)(f"{server.name}: {error}{server.cause()}", quote=error.quote) from None
        except BaseException:
            server.stop()
            if server.log:
                self._record_log(server.log)
            raise

    def record(self, watch: Stopwatch, machine_s: list[float]) -> SpeedRecord:
        server = self.boot()
        times = server.boot_s, server.output.warm_up_s, watch.warm_up_s
        engine = self.engine
        return SpeedRecord(
            engine.backend, engine.software, engine.hardware, self.settings, watch.results(), *times, machine_s
        )

    def cached(self, kind: str, asked: object, result: Any, measure: Callable[[], Result]) -> Result:
        if self.role == "candidate" and not self.plan.recipe.benchmark.reuse:
            return measure()
        entry = self._entry(kind, asked)
        if not entry.is_whole():
            self.boot()  # cards first: a run that waited for them with the entry locked could block their holder
        entry.ensure(lambda folder: save_results(folder / RESULTS_FILE, result, measure()))
        return load_results(entry.folder / RESULTS_FILE, result)

    def _distrust(self, kind: str, asked: object) -> None:
        """Forget a result without logprobs, so that the next run asks again: the server may have been at fault."""
        if not self.plan.launcher:
            with (entry := self._entry(kind, asked)).locked():
                shutil.rmtree(entry.folder, ignore_errors=True)

    def _entry(self, kind: str, asked: object) -> Entry:
        """The cache entry of a result. The engine is in its key, so a new one is evaluated anew."""
        deployment = self.deployment
        form = deployment.prepared and [deployment.target, deployment.kv_cache, deployment.rank_files]
        spec = BACKENDS[self.plan.backend]
        # Kiln's version is part of its own engine's name. Intel's plugin depends on how Kiln launches it.
        launch = spec.gaudi_plugin and not self.plan.launcher and [spec.flags(deployment), spec.environment(deployment)]
        weights = self.fingerprint if deployment.prepared else input_key("dequantize", self.fingerprint)
        how = form, self.settings, self._chat_files, deployment.parser_flags, asdict(self.engine), launch
        key = input_key("benchmark", kind, asked, weights, *how)
        return self.run.entry("benchmark", key)

    def _deploy(self, folder: Path) -> Deployment:
        plan, serving = self.plan, self.plan.recipe.serving
        flags = list(serving.extra_flags)
        if self.role in SOURCE_ROLES or plan.judges_original:
            sizes = serving.model_dump(include={"tp", "pp", "dp", "expert_parallel"})
            sizes |= {"tp": plan.original_tp, "dp": 1} if plan.original_tp else {}
            deployment = Deployment(folder, self.role, plan.target, prepared=False, extra_flags=flags, **sizes)
            deployment = replace(deployment, loader="fork") if plan.launcher else deployment
        else:
            deployment = describe_bundle(folder, read_manifest(folder), self.role, flags)
            deployment = resized(deployment, serving.tp, serving.pp, serving.dp, serving.expert_parallel)
            # As `kiln serve` will serve it.
            deployment = with_sound_cache(deployment, plan.backend, insists=plan.recipe.quantization.kv_cache == "fp8")
        config = plan.recipe.benchmark
        needs = [
            (plan.served_limit, 1),
            (config.prompt_tokens + config.output_tokens, config.concurrency),  # for the check under load
            *((one.prompt_tokens + one.output_tokens, one.concurrency) for one in self.loads),
        ]
        return replace(
            deployment,
            max_model_len=plan.served_limit,
            max_num_seqs=serving.max_num_seqs,
            cpu_cache_bytes=max(cache_bytes_for(plan.architecture, *need) for need in needs),
            buckets=self.buckets,
            # Another model may write its calls in another form.
            **({} if self.role == "champion" and deployment.parser_flags else serving.parsers),
        )

    def progress(self, done: float, total: int, unit: str) -> None:
        self.run.progress(done, total, f"{unit} ({self.role})")

    def _show_warm_up(self, step: str) -> None:
        if count := re.search(r"(?i)warmup.*?(\d+)/(\d+)", step):
            self.progress(int(count[1]), int(count[2]), "graphs compiled")


def time_together(models: list[ServedModel], repeats: int) -> list[SpeedRecord]:
    """Time the models in turns. All are up at once: one that is idle takes nothing from the others."""
    first = models[0]
    machine_s: list[float] = []

    def note_machine() -> None:
        if not first.on_cards:
            machine_s.append(time_machine())

    def progress(done: float, total: int, unit: str) -> None:
        first.run.progress(done, total, f"{unit} ({' and '.join(one.role for one in models)})")

    for model in models:
        model.boot()
    with ExitStack() as up:
        vocabulary = vocabulary_of(first.samples.tokens)
        watches = [Stopwatch(up.enter_context(one.serving()), first.loads, vocabulary) for one in models]
        run_repeats(watches, repeats, progress, note_machine)
    return [one.record(watch, machine_s) for one, watch in zip(models, watches, strict=True)]
