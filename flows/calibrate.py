"""The flow `calibrate`: the files of vllm-gaudi's calibrate_model.sh, for the QUANT_CONFIG route."""

import os
from pathlib import Path

from prefect import flow

from kiln.core.disk.files import check_writable
from kiln.core.errors import InputError
from kiln.core.recipe import Recipe
from kiln.flows.outcome import Outcome, begin_outcome
from kiln.tasks.checkpoint import fetch_checkpoint
from kiln.tasks.clipping import refuse_clipping_tree
from kiln.tasks.dataset import draw_datasets
from kiln.tasks.inc_files import write_calibration_tree
from kiln.tasks.measure import measure_ranges
from kiln.tasks.plan import Plan, plan_run
from kiln.tasks.runtime.run import tracked_run


@flow(name="calibrate", persist_result=False)
def calibrate(recipe: Recipe, output: Path, unified_size: int | None = None) -> Outcome:
    """Measure a model, and write the files that Intel Neural Compressor reads.

    Args:
        recipe: The model, the data, and the card count as `serving.tp`.
        output: The files go into a folder below this, named after the model.
        unified_size: A smaller card count to write files for as well.
    """
    recipe = recipe.model_copy(update={"until": "measure"})
    with tracked_run(recipe) as run:
        plan = plan_run(recipe)
        outcome = begin_outcome(run, plan)
        outcome.tree, sizes = locate_tree(plan, output, unified_size)
        model = fetch_checkpoint(plan)
        ranges = measure_ranges(plan, model, draw_datasets(plan, model))
        refuse_clipping_tree(plan, ranges)
        outcome.card_counts = write_calibration_tree(plan, model, ranges, outcome.tree, sizes)
        return outcome


def locate_tree(plan: Plan, output: Path, unified_size: int | None) -> tuple[Path, list[int]]:
    """The tree's folder, and the card counts to write."""
    serving = plan.recipe.serving
    if plan.recording:
        raise InputError("Calibrating measures the model itself. For recordings, use `kiln scales` or `kiln run`.")
    if unified_size:
        if serving.tp % unified_size:
            raise InputError(f"Cannot unify {serving.tp} ranks into {unified_size}. Give -r a divisor of -t.")
        plan.architecture.check_parallel_size(unified_size, serving.expert_parallel)
    # The name as it was typed, as in Intel's script: a link is not followed.
    folder = output.expanduser().resolve() / Path(os.path.abspath(plan.recipe.model)).name.lower()  # noqa: PTH100
    check_writable(folder / plan.scheme.device.folder)
    return folder, [serving.tp, *filter(None, [unified_size])]
