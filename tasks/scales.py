"""Stage `scales`: one scale for each weight, input and cache that becomes FP8."""

import re
from dataclasses import dataclass, fields

from kiln.core.quantization.scales import SCALES_FILE, TABLE_FILE, ScaleRow, Scales, compute_scales, load_scales
from kiln.core.quantization.weights import Overrides
from kiln.tasks.cache import input_key
from kiln.tasks.checkpoint import Model
from kiln.tasks.plan import Plan
from kiln.tasks.ranges import Ranges
from kiln.tasks.run import current_run
from kiln.tasks.stage import stage


@dataclass(frozen=True)
class ChosenScales:
    key: str
    scales: Scales
    overrides: Overrides | None = None  # from tuning, which `key` then covers too


def no_scales(plan: Plan) -> ChosenScales:
    """For a bundle that keeps its source's."""
    return ChosenScales(input_key(plan.scheme.as_json()), Scales())


@stage("scales")
def choose_scales(plan: Plan, model: Model, ranges: Ranges) -> ChosenScales:
    run = current_run()
    key = input_key(model.weights_key, ranges.key, plan.scheme.as_json())
    entry = run.entry("scales", key)
    run.cached = entry.ensure(
        lambda folder: compute_scales(model.checkpoint, plan.scheme, ranges.whole, run.progress).save(folder)
    )
    for name in (SCALES_FILE, TABLE_FILE):
        run.tracker.artifact(entry.folder / name, "scales")
    scales = load_scales(entry.folder)
    run.tracker.metrics(
        {"scales/count": len(scales.rows), "scales/least_headroom": min(row.headroom for row in scales.rows)}
    )
    run.tracker.series(_by_layer(scales))
    columns = {column.name: [getattr(row, column.name) for row in scales.rows] for column in fields(ScaleRow)}
    run.tracker.client.log_table(run.tracker.run_id, columns, "scales/table.json")
    return ChosenScales(key, scales)


def _by_layer(scales: Scales) -> dict[str, dict[int, float]]:
    """For MLflow's charts, with the layer as the step. Of a layer's experts, the largest."""
    series: dict[str, dict[int, float]] = {}
    for row in (row for row in scales.rows if row.quantity != "weight"):
        if match := re.search(r"layers\.(\d+)\.(?:.*\.)?([a-z]\w*)(?:\.\d+)?$", row.module):
            part = match[2] if row.quantity == "input" else row.quantity
            for key, value in ((f"layer_scale/{part}", row.scale), (f"layer_range/{part}", row.maxabs)):
                steps = series.setdefault(key, {})
                steps[int(match[1])] = max(value, steps.get(int(match[1]), 0))
    return series
