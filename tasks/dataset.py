"""Stage `dataset`: draw and tokenize the calibration samples, and the held-out ones that the gate will use."""

import logging
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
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
from kiln.core.evaluation.findings import Gap
from kiln.core.privacy import operator_allows_text
from kiln.core.recipe import PACKAGED_HELD_OUT, Benchmark, Data, Recipe, is_packaged
from kiln.tasks.checkpoint import Model
from kiln.tasks.plan import Plan
from kiln.tasks.registry import version_tags
from kiln.tasks.registry.versions import find_version
from kiln.tasks.runtime.run import current_run
from kiln.tasks.runtime.stage import stage

log = logging.getLogger(__name__)

SAMPLES_FILE, COUNT_FILE = "samples.json", "count.json"
EXAMPLE_CHARACTERS = 200
HELD_OUT_SHARE, LEAST_HELD_OUT = 0.25, 2  # of the different rows, where one source serves both ends
USED_UP = Gap(
    "held-out rows of its own data",
    "it was calibrated on every row of that data, so it was judged on the packaged texts; give --eval-data",
)


@dataclass(frozen=True)
class Datasets:
    """Each is None where the plan has no source for it."""

    calibration: Samples | None
    evaluation: Samples | None
    fresh: Samples | None = None
    texts: TextRecord | None = None  # of the calibration, whether it was drawn now or by the run that made the bundle
    longest: int = 0  # tokens in the longest row of any of the user's sources
    gaps: tuple[Gap, ...] = ()  # what the gate should have had, and has not
    evaluation_source: Source | None = None


def covering(plan: Plan, datasets: Datasets) -> Plan:
    """With the text that was drawn, and a served limit that takes the user's longest request, unless one is set.

    Nor does that limit fall below the champion's: clients rely on it, also after a week of short requests.
    """
    if not datasets.evaluation:
        return plan
    champion = find_version(current_run().tracker.client, plan.name)
    least = int(champion.tags.get(version_tags.JUDGED_CONTEXT, 0)) if champion else 0
    covered = replace(
        plan, evaluation=datasets.evaluation_source, longest_request=datasets.longest, least_context=least
    )
    if covered.served_limit > plan.served_limit:
        why = "the champion was" if covered.served_limit <= least else "your longest request needs"
        log.info(
            "Contexts are judged up to %d tokens, as %s. --max-model-len sets another limit.", covered.served_limit, why
        )
    elif datasets.longest >= covered.served_limit:
        log.warning("Your longest request is beyond the served limit, %d. Servers will refuse it.", plan.served_limit)
    return covered


def may_record(recipe: Recipe, source: str) -> bool:
    return is_packaged(source) or (recipe.data.log_example and operator_allows_text())


@stage("dataset")
def draw_datasets(plan: Plan, model: Model, texts: TextRecord | None = None, gaps: Collection[Gap] = ()) -> Datasets:
    """`texts` stands in for the calibration of a bundle that is already prepared."""
    run, recipe, drawer = current_run(), plan.recipe, _Drawer(plan, model)
    calibration = evaluation = fresh = source = None
    run.cached = True
    if plan.data:
        wish = recipe.data.model_copy(update={"samples": drawer.calibration_count(plan.data)})
        calibration = drawer.samples(plan.data, wish, wish.seed)
        _report("calibration", calibration, plan.data)
        if recipe.data.log_example and may_record(recipe, plan.data.name):
            log.info("The first sample begins: %r", calibration.example[:EXAMPLE_CHARACTERS])
            run.tracker.client.log_text(run.tracker.run_id, calibration.example, "dataset/example.txt")
        longest = drawer.longest(plan.data, wish.column) if recipe.until != "measure" else 0
        texts = describe_texts(run.home, plan.data.name, calibration, longest)
    lengths, used = [texts.longest if texts else 0], texts.rows if texts else ()
    if plan.evaluation:
        source, column = plan.evaluation, recipe.held_out[1]
        try:
            evaluation = drawer.held_out(source, column, calibration, used)
        except NoRowsLeft:
            if calibration:  # the recipe can still be mended; a prepared bundle cannot
                raise
            gaps, source = [*gaps, USED_UP], resolve_source(PACKAGED_HELD_OUT)
            evaluation = drawer.held_out(source, None, None, used)
        lengths.append(drawer.longest(plan.evaluation, column))
        _report("evaluation", evaluation, source)
    if plan.fresh:
        fresh = drawer.held_out(plan.fresh, recipe.data.column, calibration, used)
        lengths.append(drawer.longest(plan.fresh, recipe.data.column))
        _report("fresh", fresh, plan.fresh)
    return Datasets(calibration, evaluation, fresh, texts, max(lengths), tuple(gaps), source)


def describe_texts(home: Home, source: str, calibration: Samples, longest: int) -> TextRecord:
    rows = tuple(digest[:PREFIX_CHARACTERS] for digest in calibration.row_digests)
    return TextRecord(kind=kind_of_text(home, source), rows=rows, longest=longest)


def rows_to_calibrate_on(source: Source, column: str | None, wanted: int) -> int:
    """Fewer than `wanted`, if the gate would otherwise be left with less than its share of the source."""
    enough = math.ceil(wanted / (1 - HELD_OUT_SHARE)) + LEAST_HELD_OUT
    rows = count_distinct_rows(source, column, enough)
    return min(wanted, max(1, rows - max(LEAST_HELD_OUT, int(HELD_OUT_SHARE * rows))))


class _Drawer:
    """Each answer is kept in the cache, so a rerun reads a source only to hash it."""

    def __init__(self, plan: Plan, model: Model) -> None:
        self._plan, self._model, self._tokenizer = plan, model, cache(model.checkpoint.load_tokenizer)
        self._fingerprints: dict[str, str] = {}

    def calibration_count(self, source: Source) -> int:
        recipe, data = self._plan.recipe, self._plan.recipe.data
        is_gated = recipe.until in (None, "gate")
        if not is_gated or is_packaged(data.source) or recipe.held_out[0] != data.source:
            return data.samples
        asked = ["rows", data.column, data.samples]
        count = self._count(source, asked, lambda: rows_to_calibrate_on(source, data.column, data.samples))
        if count < data.samples:
            log.info("Calibration takes %d rows of %s, and the others are held out for the gate.", count, source.name)
        return count

    def longest(self, source: Source, column: str | None) -> int:
        if is_packaged(source.name):
            return 0
        most = self._plan.architecture.max_positions
        column = _column_of(source, column)
        asked = ["longest", self._model.tokenizer_key, column, most]
        return self._count(source, asked, lambda: longest_row_tokens(source, self._tokenizer(), column, most))

    def held_out(
        self, source: Source, column: str | None, calibration: Samples | None, rows: Collection[str]
    ) -> Samples:
        """With a seed of its own, so that changing the calibration's leaves the yardstick alone."""
        wish = self._plan.recipe.benchmark.model_copy(update={"column": _column_of(source, column)})
        return self.samples(source, wish, 0, calibration, rows)

    def samples(
        self,
        source: Source,
        wish: Data | Benchmark,
        seed: int,
        exclude: Samples | None = None,
        rows: Collection[str] = (),
    ) -> Samples:
        run = current_run()
        request: dict[str, Any] = {"count": wish.samples, "max_tokens": wish.max_tokens, "seed": seed}
        request |= {"column": wish.column, "exclude_rows": rows}
        key = input_key(self._hash(source), self._model.tokenizer_key, request, exclude and exclude.fingerprint())

        def draw(folder: Path) -> None:
            drawn = draw_samples(source, self._tokenizer(), **request, exclude=exclude, progress=run.progress)
            drawn.save(folder / SAMPLES_FILE)

        run.cached &= (entry := run.entry("dataset", key)).ensure(draw)
        return Samples.load(entry.folder / SAMPLES_FILE)

    def _count(self, source: Source, asked: list[Any], count: Callable[[], int]) -> int:
        entry = current_run().entry("dataset", input_key(self._hash(source), asked))
        entry.ensure(lambda folder: save_results(folder / COUNT_FILE, int, count()))
        return load_results(entry.folder / COUNT_FILE, int)

    def _hash(self, source: Source) -> str:
        if source.name not in self._fingerprints:
            self._fingerprints[source.name] = source.fingerprint()
        return self._fingerprints[source.name]


def _column_of(source: Source, column: str | None) -> str | None:
    """The packaged texts and the copies of traffic are Kiln's own files, whatever the user's columns are called."""
    return column if kind_of_text(current_run().home, source.name) == "own" else None


def _report(purpose: str, samples: Samples, source: Source) -> None:
    counts = {"asked": samples.asked, "used": samples.used, "cut": samples.cut, "skipped": samples.skipped}
    tokens = sum(map(len, samples.tokens))
    account = ", ".join(f"{count} {what}" for what, count in counts.items())
    log.info("%s samples: %s; %s tokens.", purpose.capitalize(), account, f"{tokens:,}")
    tracker = current_run().tracker
    tracker.metrics(
        {f"{purpose}/samples_{what}": count for what, count in counts.items()} | {f"{purpose}/tokens": tokens}
    )
    tracker.tags({f"kiln.{purpose}_data": samples.fingerprint()})
    tracker.dataset(purpose, source.name, samples.fingerprint(), {"num_rows": samples.used, "tokens": tokens})
