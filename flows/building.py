"""The stages between a checkpoint and its scales, which `release` shares with `api.quantize`. No Prefect is needed."""

from kiln.core.bundle.ranges import Ranges
from kiln.core.data.samples import Samples
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.tasks.measure import UNMEASURED, measure_ranges
from kiln.tasks.recordings import expand_recordings, postprocess_recordings, unify_recordings
from kiln.tasks.runtime.run import Run
from kiln.tasks.scales import ChosenScales, choose_scales, no_scales
from kiln.tasks.sensitivity import spare_sensitive_layers
from kiln.tasks.tune import tune_rounding


def find_ranges(run: Run, plan: QuantPlan, model: Model, samples: Samples | None) -> Ranges:
    if plan.recording:
        recorded = postprocess_recordings(run, plan)
        return expand_recordings(run, plan, recorded, unify_recordings(run, plan, model, recorded))
    return measure_ranges(run, plan, model, samples) if samples else UNMEASURED


def find_scales(
    run: Run, plan: QuantPlan, model: Model, samples: Samples | None, ranges: Ranges
) -> tuple[QuantPlan, ChosenScales]:
    """Choose and tune the scales. The plan comes back without the layers that stay in BF16."""
    if samples and plan.config.ranks_layers:
        plan = spare_sensitive_layers(run, plan, model, samples, ranges)
    scales = choose_scales(run, plan, model, ranges) if plan.kind.needs_ranges(plan.scheme) else no_scales(plan)
    if samples and plan.tunes:
        scales = tune_rounding(run, plan, model, samples, ranges, scales)
    return plan, scales
