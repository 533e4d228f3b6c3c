"""Values beyond their scales. The gate may judge what clipping costs; what no gate will see must not clip."""

import json

from kiln.core.calibration.report import clipped_modules, describe_clipping
from kiln.core.errors import InputError
from kiln.core.quantization.fidelity.overrides import REPORT_FILE
from kiln.tasks.plan import Plan
from kiln.tasks.ranges import Ranges
from kiln.tasks.run import current_run
from kiln.tasks.scales import ChosenScales

CURE = "Use --scale-method maxabs_pow2, which fits any value, or list those modules in quantization.block_names."


def refuse_clipping_tree(plan: Plan, ranges: Ranges) -> None:
    """INC's files are neither tuned nor judged."""
    if clipped := clipped_modules(ranges.quantized(plan), plan.scheme.method, plan.scheme.device):
        raise InputError(f"{describe_clipping(clipped, plan.scheme.device)} They would be clipped. {CURE}")


def refuse_clipping_bundle(plan: Plan, chosen: ChosenScales) -> None:
    """For a run that stops before the gate."""
    if plan.recipe.until != "prepare":
        return
    shrunk = _shrunk_inputs(chosen) if chosen.overrides else set()
    # A search clips a few weights on purpose, where that lessens the error.
    rows = [row for row in chosen.scales.rows if not (row.quantity == "weight" and plan.scheme.method.search)]
    clipped = {
        row.module: (row.maxabs, row.maxabs * row.headroom)
        for row in rows
        if row.headroom < 1 and not (row.quantity == "input" and row.module in shrunk)
    }
    if clipped:
        raise InputError(
            f"{describe_clipping(clipped, plan.scheme.device)} They would be clipped, and this run has no gate. {CURE} "
            "Or leave out --until, so that the gate judges the cost."
        )


def _shrunk_inputs(chosen: ChosenScales) -> set[str]:
    """The matrices into whose inputs tuning folded factors, which it chooses so that every channel fits."""
    report = json.loads((current_run().entry("tune", chosen.key).folder / REPORT_FILE).read_bytes())
    return {matrix["node"] for layer in report["layers"] for matrix in layer["matrices"] if matrix["factored_channels"]}
