"""Stage `dataset`: draw and tokenize the calibration samples, and the held-out ones that the gate will use."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from kiln.core.calibration.datasets.samples import Samples
from kiln.core.calibration.datasets.sampling import draw_samples
from kiln.core.calibration.datasets.sources import Source
from kiln.core.recipe import Benchmark, Data
from kiln.tasks.cache import input_key
from kiln.tasks.checkpoint import Model
from kiln.tasks.plan import Plan
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage

log = logging.getLogger(__name__)

SAMPLES_FILE = "samples.json"
EXAMPLE_CHARACTERS = 200


@dataclass(frozen=True)
class Datasets:
    """Each is None where the plan has no source for it."""

    calibration: Samples | None
    evaluation: Samples | None
    fresh: Samples | None = None


@stage("dataset")
def draw_datasets(plan: Plan, model: Model) -> Datasets:
    run, recipe, tokenizer = current_run(), plan.recipe, cache(model.checkpoint.load_tokenizer)
    calibration = evaluation = fresh = None
    run.cached = True
    if plan.data:
        calibration = _draw(plan.data, recipe.data, recipe.data.seed, model, tokenizer, exclude=None)
        _report("calibration", calibration, plan.data)
        if recipe.data.log_example:
            log.info("The first sample begins: %r", calibration.example[:EXAMPLE_CHARACTERS])
            run.tracker.client.log_text(run.tracker.run_id, calibration.example, "dataset/example.txt")
    if plan.evaluation:
        # A seed of its own, so that changing the calibration's leaves the yardstick alone.
        evaluation = _draw(plan.evaluation, recipe.benchmark, 0, model, tokenizer, exclude=calibration)
        _report("evaluation", evaluation, plan.evaluation)
    if plan.fresh:
        wish = recipe.benchmark.model_copy(update={"column": recipe.data.column})
        fresh = _draw(plan.fresh, wish, 0, model, tokenizer, exclude=calibration)
        _report("fresh", fresh, plan.fresh)
    return Datasets(calibration, evaluation, fresh)


def _draw(
    source: Source,
    wish: Data | Benchmark,
    seed: int,
    model: Model,
    tokenizer: Callable[[], Any],
    exclude: Samples | None,
) -> Samples:
    run = current_run()
    request: dict[str, Any] = {
        "count": wish.samples,
        "max_tokens": wish.max_tokens,
        "seed": seed,
        "column": wish.column,
    }
    key = input_key(source.fingerprint(), model.tokenizer_key, request, exclude and exclude.fingerprint())
    entry = run.entry("dataset", key)
    run.cached &= entry.ensure(
        lambda folder: draw_samples(source, tokenizer(), **request, exclude=exclude, progress=run.progress).save(
            folder / SAMPLES_FILE
        )
    )
    return Samples.load(entry.folder / SAMPLES_FILE)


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
