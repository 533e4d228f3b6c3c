"""Plan the folder of Intel's files that `kiln calibrate` writes."""

import os
from pathlib import Path

from kiln.core.disk.files import check_writable
from kiln.core.errors import InputError
from kiln.core.models.families import check_has_nodes
from kiln.core.planning.plan import Plan


def locate_tree(plan: Plan, output: Path, unified_size: int | None) -> tuple[Path, list[int]]:
    """The tree's folder, and the card counts to write."""
    serving = plan.recipe.serving
    check_has_nodes(plan.model.architecture.model_type, "Intel's files", "Make a bundle with `kiln run`.")
    if plan.quant.recording:
        raise InputError("Calibrating measures the model itself. For recordings, use `kiln scales` or `kiln run`.")
    if unified_size:
        if serving.tp % unified_size:
            raise InputError(f"Cannot unify {serving.tp} ranks into {unified_size}. Give -r a divisor of -t.")
        plan.model.architecture.check_parallel_size(unified_size, serving.expert_parallel)
    # The name as it was typed, as in Intel's script: a link is not followed.
    folder = output.expanduser().resolve() / Path(os.path.abspath(plan.recipe.model)).name.lower()  # noqa: PTH100
    check_writable(folder / plan.quant.scheme.device.folder)
    return folder, [serving.tp, *filter(None, [unified_size])]
