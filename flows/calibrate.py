"""The flow `calibrate`: the files of vllm-gaudi's calibrate_model.sh, for the QUANT_CONFIG route."""

from pathlib import Path

from prefect import flow

from kiln.core.planning.inc_tree import locate_tree
from kiln.core.recipe import Recipe, changed
from kiln.flows.building import find_ranges
from kiln.flows.outcome import Outcome, begin_outcome
from kiln.serving.plan import served_limit
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.dataset import draw_datasets
from kiln.tasks.inc_files import write_calibration_tree
from kiln.tasks.plan import plan_run
from kiln.tasks.runtime.tracked_run import tracked_run


@flow(name="calibrate", persist_result=False)
def calibrate(recipe: Recipe, output: Path, unified_size: int | None = None) -> Outcome:
    """Measure a model, and write the files that Intel Neural Compressor reads.

    Args:
        recipe: The model, the data, and the card count as `serving.tp`.
        output: The files go into a folder below this, named after the model.
        unified_size: A smaller card count to write files for as well.
    """
    recipe = changed(recipe, {"until": "measure", "data.samples": recipe.data.drawn})  # all, as Intel's script does
    with tracked_run(recipe) as run:
        plan, _ = plan_run(run, recipe)
        outcome = begin_outcome(run, plan, None)
        outcome.tree, sizes = locate_tree(plan, output, unified_size)
        model = fetch_checkpoint(run, plan.model)
        if model.is_imported:
            outcome.model = str(model.checkpoint.folder)  # which is what vLLM must be given beside these files
        model = model.served_at(served_limit(plan, 0))
        ranges = find_ranges(run, plan.quant, model, draw_datasets(run, plan, model).calibration)
        outcome.card_counts = write_calibration_tree(
            run, plan.quant, plan.model.source, model, ranges, outcome.tree, sizes
        )
        return outcome
