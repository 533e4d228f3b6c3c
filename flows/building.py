"""The stages between a checkpoint and its scales, which `release` shares with `api.quantize`. No Prefect is needed."""

from kiln.core.bundle.manifest import Bundle
from kiln.core.bundle.ranges import Ranges
from kiln.core.data.samples import Samples
from kiln.core.evaluation.datasets import Datasets
from kiln.core.models.pinned import Model
from kiln.core.planning.plan import Plan, with_scheme
from kiln.core.planning.quantization import QuantPlan
from kiln.tasks.measure import UNMEASURED, measure_ranges
from kiln.tasks.recordings import expand_recordings, postprocess_recordings, unify_recordings
from kiln.tasks.runtime.run import Run
from kiln.tasks.scales import ChosenScales, choose_scales, no_scales
from kiln.tasks.search import Found, Search
from kiln.tasks.sensitivity import spare_sensitive_layers
from kiln.tasks.tune import tune_rounding


def find_ranges(run: Run, plan: QuantPlan, model: Model, samples: Samples | None) -> Ranges:
    if plan.recording:
        recorded = postprocess_recordings(run, plan)
        return expand_recordings(run, plan, recorded, unify_recordings(run, plan, model, recorded))
    return measure_ranges(run, plan, model, samples) if samples else UNMEASURED


def find_scheme(
    run: Run, plan: Plan, model: Model, datasets: Datasets, ranges: Ranges, champion: Bundle | None = None
) -> tuple[Plan, ChosenScales, Found | None]:
    """The plan with the scheme that is to be written, its scales, and what a search found."""
    plan = with_scheme(plan, plan.quant.scheme, model.checkpoint.context)
    if plan.space:
        plan.space.check_any_fits()
        found = Search(run, plan, model, datasets, ranges, champion).find()
        return found.plan, found.scales, found
    quant, scales = _find_scales(run, plan.quant, model, datasets.calibration, ranges)
    return with_scheme(plan, quant.scheme), scales, None


def _find_scales(
    run: Run, plan: QuantPlan, model: Model, samples: Samples | None, ranges: Ranges
) -> tuple[QuantPlan, ChosenScales]:
    """Choose and tune the scales. The plan comes back without the layers that stay in BF16."""
    if samples and plan.config.ranks_layers:
        plan = spare_sensitive_layers(run, plan, model, samples, ranges)
    scales = choose_scales(run, plan, model, ranges) if plan.kind.needs_ranges(plan.scheme) else no_scales(plan)
    if samples and plan.tunes:
        scales = tune_rounding(run, plan, model, samples, ranges, scales)
    return plan, scales
