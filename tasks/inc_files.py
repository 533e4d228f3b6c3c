"""Stage `files`: write what Intel's calibrate_model.sh would leave behind."""

from pathlib import Path

from kiln.core.bundle.compressed.calibration_tree import update_tree
from kiln.core.bundle.ranges import Ranges
from kiln.core.checkpoint.source import ModelSource
from kiln.core.errors import InputError
from kiln.core.inc.report import clipped_modules, describe_clipping
from kiln.core.inc.selection import only_selected
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.tasks.runtime.run import Run, stage


@stage("files")
def write_calibration_tree(
    run: Run, plan: QuantPlan, source: ModelSource, model: Model, ranges: Ranges, folder: Path, sizes: list[int]
) -> list[int]:
    """Write the tree, and return the card counts that it now serves. No gate judges it, so nothing may clip."""
    selected = only_selected(ranges.ranks(1)[0], plan.scheme, plan.architecture)
    if clipped := clipped_modules(selected, plan.scheme.method, plan.scheme.device):
        raise InputError(
            f"{describe_clipping(clipped, plan.scheme.device)} They would be clipped. Use --scale-method maxabs_pow2, "
            "which fits any value, or list those modules in quantization.block_names."
        )
    expert_parallel = plan.layout.expert_parallel
    origin = {"model": source.model, "revision": source.commit, "weights": model.weights_key}
    provenance = origin | ranges.data.model_dump() | {"expert_parallel": expert_parallel}
    written = update_tree(
        folder, plan.architecture, plan.scheme, ranges.ranks, sizes, expert_parallel, ranges.data.samples, provenance
    )
    tracker = run.tracker
    for path in written.files:
        tracker.artifact(path, str(Path("measurements/inc") / path.parent.relative_to(folder)))
    tracker.tags({"kiln.tree": str(folder)})
    return written.sizes
