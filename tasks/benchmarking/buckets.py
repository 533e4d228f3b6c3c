"""The bucket file that a run's servers warm up with."""

import logging
from dataclasses import asdict
from pathlib import Path

from kiln.core.data.sources import Source
from kiln.core.disk.files import write_json
from kiln.core.models.pinned import Model
from kiln.serving.backends import BACKENDS
from kiln.serving.gaudi.buckets.bucket_file import DERIVE, check_within, clean_copy, write_buckets
from kiln.serving.gaudi.buckets.derive import plan_buckets, prompt_lengths
from kiln.serving.gaudi.buckets.shapes import Limits
from kiln.serving.plan import ServePlan
from kiln.tasks.runtime.tracked_run import TrackedRun

log = logging.getLogger(__name__)

ROWS = 1024
DEFAULT_SEQUENCES, CHUNK_TOKENS = 64, 2048


def resolve_buckets(run: TrackedRun, plan: ServePlan, model: Model, data: Source | None) -> Path | None:
    """The recipe's bucket file, or one derived from the data. A run on a CPU records it too, for a Gaudi host."""
    recipe = plan.recipe
    if recipe.serving.buckets is None:
        return None
    if recipe.serving.buckets != DERIVE:
        copy, stated = clean_copy(Path(recipe.serving.buckets).expanduser(), run.home.cache)
        if stated and BACKENDS[plan.backend].gaudi_plugin:  # now, and not when the first server boots
            check_within(stated, plan.served_limit, recipe.serving.max_num_seqs, recipe.serving.extra_flags)
        run.tracker.text("buckets/buckets.txt", copy.read_text(encoding="utf-8"))  # for an export
        return copy
    source, column = (data, recipe.data.column) if data else (plan.held_out.source, recipe.benchmark.column)
    limits = Limits(plan.served_limit, recipe.serving.max_num_seqs or DEFAULT_SEQUENCES, CHUNK_TOKENS)
    lengths = prompt_lengths(source, model.checkpoint.load_tokenizer(), ROWS, limits.max_model_len, column)
    found, folder = plan_buckets(lengths, recipe.benchmark.output_tokens, limits), run.logs / "buckets"
    write_buckets(folder / "buckets.txt", found.buckets, limits)
    costs = {"derived": asdict(found.derived), "default": asdict(found.default)}
    write_json(folder / "costs.json", costs)
    run.tracker.artifact(folder, "buckets")
    run.tracker.metrics({f"buckets/{kind}_{key}": value for kind, cost in costs.items() for key, value in cost.items()})
    log.info("The derived buckets are %d graphs; the plugin's default, %d.", found.derived.graphs, found.default.graphs)
    return clean_copy(folder / "buckets.txt", run.home.cache)[0]
