"""Stage `dataset`: draw and tokenize the calibration samples, and the held-out ones that the gate will use."""

import logging
import math
import shutil
from collections.abc import Callable, Collection
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from kiln.core.bundle.manifest import TextRecord
from kiln.core.bundle.origins import kind_of_text
from kiln.core.data.samples import Samples
from kiln.core.data.sampling import PREFIX_CHARACTERS, NoRowsLeft, draw_samples
from kiln.core.data.sources import Source, resolve_source
from kiln.core.data.survey import count_distinct_rows, longest_row_tokens
from kiln.core.disk.cache import input_key
from kiln.core.disk.home import Home
from kiln.core.disk.stored import load_results, save_results
from kiln.core.errors import InputError
from kiln.core.evaluation.datasets import Datasets
from kiln.core.evaluation.gaps import Gap
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan
from kiln.core.privacy import may_record
from kiln.core.recipe import PACKAGED_HELD_OUT, Benchmark, Data, Recipe, is_packaged
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)

SAMPLES_FILE, COUNT_FILE = "samples.json", "count.json"
EXAMPLE_CHARACTERS = 200
HELD_OUT_SHARE, LEAST_HELD_OUT = 0.25, 2  # of the different rows, where one source serves both ends
USED_UP = Gap(
    "held-out rows of its own data",
    "it was calibrated on every row of that data, so it was judged on the packaged texts; give --eval-data",
)


@stage("dataset")
def draw_datasets(
    run: Run, plan: Plan, model: Model, texts: TextRecord | None = None, gaps: Collection[Gap] = ()
) -> Datasets:
    """Draw the samples. `texts` stands in for the calibration of a bundle that is already prepared."""
    recipe, data, held_out, sampler = plan.recipe, plan.quant.data, plan.held_out, _Sampler(run, plan.recipe, model)
    calibration = evaluation = fresh = source = search = None
    run.cached = True
    if data:
        config = recipe.data.model_copy(update={"samples": sampler.calibration_count(data)})
        calibration = sampler.samples(data, config, config.seed)
        _report(run, "calibration", calibration, data)
        if recipe.data.log_example and may_record(recipe, data.name):
            log.info("The first sample begins: %r", calibration.example[:EXAMPLE_CHARACTERS])
            run.tracker.text("dataset/example.txt", calibration.example)
        longest = sampler.longest(data, config.column) if recipe.until != "measure" else 0
        texts = describe_texts(run.home, data.name, calibration, longest)
    if plan.search and texts:
        search = sampler.for_search(plan.search, recipe.held_out[1], calibration, texts.rows)
        _report(run, "search", search, plan.search)
        texts = texts.model_copy(update={"searched": _short_digests(search)})
    lengths, used = [texts.longest if texts else 0], (*texts.rows, *texts.searched) if texts else ()
    if held_out:
        source, column = held_out.source, recipe.held_out[1]
        try:
            evaluation = sampler.held_out(source, column, calibration, used)
        except NoRowsLeft:
            if calibration:  # the recipe can still be mended; a prepared bundle cannot
                raise
            gaps, source = [*gaps, USED_UP], resolve_source(PACKAGED_HELD_OUT)
            evaluation = sampler.held_out(source, None, None, used)
        lengths.append(sampler.longest(held_out.source, column))
        _report(run, "evaluation", evaluation, source)
    if held_out and held_out.fresh:
        fresh = sampler.held_out(held_out.fresh, recipe.data.column, calibration, used)
        lengths.append(sampler.longest(held_out.fresh, recipe.data.column))
        _report(run, "fresh", fresh, held_out.fresh)
    return Datasets(calibration, evaluation, fresh, texts, max(lengths), tuple(gaps), source, search)


def describe_texts(home: Home, source: str, calibration: Samples, longest: int) -> TextRecord:
    return TextRecord(kind=kind_of_text(home, source), rows=_short_digests(calibration), longest=longest)


def _short_digests(samples: Samples) -> tuple[str, ...]:
    return tuple(digest[:PREFIX_CHARACTERS] for digest in samples.row_digests)


def rows_to_calibrate_on(source: Source, column: str | None, wanted: int) -> int:
    """Count the rows for calibration: fewer than `wanted`, if the gate would lack its share."""
    enough = math.ceil(wanted / (1 - HELD_OUT_SHARE)) + LEAST_HELD_OUT
    rows = count_distinct_rows(source, column, enough)
    return min(wanted, max(1, rows - max(LEAST_HELD_OUT, int(HELD_OUT_SHARE * rows))))


class _Sampler:
    """Draws and counts rows. Each result is cached, so a rerun reads a source only to hash it."""

    def __init__(self, run: Run, recipe: Recipe, model: Model) -> None:
        self._run, self._recipe, self._model = run, recipe, model
        self._tokenizer = cache(model.checkpoint.load_tokenizer)
        self._tokenizer_key = [model.tokenizer_key, *map(version, ("transformers", "tokenizers"))]
        self._fingerprints: dict[str, str] = {}

    def calibration_count(self, source: Source) -> int:
        recipe, data = self._recipe, self._recipe.data
        is_gated = recipe.until in (None, "gate") or recipe.quantization.searches
        if not is_gated or is_packaged(data.source) or recipe.held_out[0] != data.source:
            return data.drawn
        asked = ["rows", data.column, data.drawn]
        count = self._count(source, asked, lambda: rows_to_calibrate_on(source, data.column, data.drawn))
        if count < data.drawn:
            log.info("Calibration takes %d rows of %s, and the others are held out for the gate.", count, source.name)
        return count

    def longest(self, source: Source, column: str | None) -> int:
        if is_packaged(source.name):
            return 0
        most = self._model.checkpoint.architecture.max_positions
        column = self._column_of(source, column)
        asked = ["longest", self._tokenizer_key, column, most]
        return self._count(source, asked, lambda: longest_row_tokens(source, self._tokenizer(), column, most))

    def held_out(
        self, source: Source, column: str | None, calibration: Samples | None, rows: Collection[str]
    ) -> Samples:
        """Draw the gate's samples, with a seed of their own so that the calibration's does not change them."""
        config = self._recipe.benchmark.model_copy(update={"column": self._column_of(source, column)})
        return self.samples(source, config, 0, calibration, rows)

    def for_search(
        self, source: Source, column: str | None, calibration: Samples | None, rows: Collection[str]
    ) -> Samples:
        """As many rows as the gate's first look, but at most half of those that the two must share."""
        config = self._recipe.benchmark.model_copy(update={"column": self._column_of(source, column)})
        count = config.samples
        if not is_packaged(source.name):
            both = config.model_copy(update={"samples": 2, "max_samples": 2 * count})
            if (count := self.samples(source, both, 0, calibration, rows).used // 2) < LEAST_HELD_OUT:
                raise InputError(
                    f"The preset auto and the gate each need {LEAST_HELD_OUT} or more rows of {source.name} that "
                    "calibration does not use. Give more rows, or name other text with --eval-data."
                )
        return self.samples(
            source, config.model_copy(update={"samples": count, "max_samples": count}), 0, calibration, rows
        )

    def samples(
        self,
        source: Source,
        config: Data | Benchmark,
        seed: int,
        exclude: Samples | None = None,
        rows: Collection[str] = (),
    ) -> Samples:
        run = self._run
        request: dict[str, Any] = {"count": config.samples, "max_tokens": config.max_tokens, "seed": seed}
        request |= {"column": config.column, "exclude_rows": rows}
        request |= {"held_out_budget": config.budget} if isinstance(config, Benchmark) else {}
        key = input_key("dataset", self._hash(source), self._tokenizer_key, request, exclude and exclude.fingerprint())

        def draw(folder: Path) -> None:
            drawn = draw_samples(source, self._tokenizer(), **request, exclude=exclude, progress=run.progress)
            drawn.save(folder / SAMPLES_FILE)

        run.cached &= (entry := run.entry("dataset", key)).ensure(draw)
        if (samples := Samples.load(entry.folder / SAMPLES_FILE)).is_stale:
            with entry.locked():
                shutil.rmtree(entry.folder, ignore_errors=True)
            run.cached &= entry.ensure(draw)
            return Samples.load(entry.folder / SAMPLES_FILE)
        return samples

    def _count(self, source: Source, asked: list[Any], count: Callable[[], int]) -> int:
        entry = self._run.entry("dataset", input_key("dataset", self._hash(source), asked))
        entry.ensure(lambda folder: save_results(folder / COUNT_FILE, int, count()))
        return load_results(entry.folder / COUNT_FILE, int)

    def _hash(self, source: Source) -> str:
        if source.name not in self._fingerprints:
            self._fingerprints[source.name] = source.fingerprint()
        return self._fingerprints[source.name]

    def _column_of(self, source: Source, column: str | None) -> str | None:
        """The user's column, or None for the packaged texts and the copies of traffic, which Kiln wrote."""
        return column if kind_of_text(self._run.home, source.name) == "own" else None


def _report(run: Run, purpose: str, samples: Samples, source: Source) -> None:
    counts = {"asked": samples.asked, "used": samples.used, "cut": samples.cut, "skipped": samples.skipped}
    counts |= {"with_images": samples.with_images} if samples.with_images else {}
    tokens = sum(map(len, samples.tokens))
    account = ", ".join(f"{count} {what.replace('_', ' ')}" for what, count in counts.items())
    log.info("%s samples: %s; %s tokens.", purpose.capitalize(), account, f"{tokens:,}")
    if not is_packaged(source.name) or samples.departures:
        samples.warn(source.name)
    counts["other_calls"] = samples.other_calls
    tracker = run.tracker
    tracker.metrics(
        {f"{purpose}/samples_{what}": count for what, count in counts.items()} | {f"{purpose}/tokens": tokens}
    )
    tracker.tags({f"kiln.{purpose}_data": samples.fingerprint()})
    tracker.dataset(purpose, source.name, samples.fingerprint(), {"num_rows": samples.used, "tokens": tokens})
