"""Stage `files`: write what Intel's calibrate_model.sh would leave behind."""

from pathlib import Path

from kiln.core.bundle.compressed.calibration_tree import update_tree
from kiln.tasks.checkpoint import Model
from kiln.tasks.plan import Plan
from kiln.tasks.reporting.ranges import Ranges
from kiln.tasks.runtime.run import current_run
from kiln.tasks.runtime.stage import stage


@stage("files")
def write_calibration_tree(plan: Plan, model: Model, ranges: Ranges, folder: Path, sizes: list[int]) -> list[int]:
    """Returns the card counts that the tree now serves."""
    expert_parallel = plan.recipe.serving.expert_parallel
    origin = {"model": plan.source.model, "revision": plan.source.commit, "weights": model.weights_key}
    provenance = origin | ranges.data.model_dump() | {"expert_parallel": expert_parallel}
    written = update_tree(
        folder, plan.architecture, plan.scheme, ranges.ranks, sizes, expert_parallel, ranges.data.samples, provenance
    )
    tracker = current_run().tracker
    for path in written.files:
        tracker.artifact(path, str(Path("measurements/inc") / path.parent.relative_to(folder)))
    tracker.tags({"kiln.tree": str(folder)})
    return written.sizes
