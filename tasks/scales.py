"""Stage `scales`: one scale for each weight, input and cache that becomes FP8."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from kiln.core.bundle.ranges import Ranges
from kiln.core.disk.cache import input_key
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.core.quantization.ranges import Peaks
from kiln.core.quantization.scales import Scales, compute_scales, load_scales
from kiln.core.quantization.scheme import Scheme
from kiln.tasks.runtime.run import Run, stage


@dataclass(frozen=True)
class ChosenScales:
    key: str
    scales: Scales
    overrides: Mapping[str, Tensor] | None = None  # from tuning, which `key` then covers too
    moved_ranges: Peaks = field(default_factory=dict)  # by smoothing
    tuning_key: str = ""


def no_scales(plan: QuantPlan) -> ChosenScales:
    """Stand in for this stage where a bundle keeps its source's scales."""
    return ChosenScales(input_key("scales", plan.scheme.as_json()), Scales())


def scales_key(model: Model, ranges: Ranges, scheme: Scheme) -> str:
    return input_key("scales", model.values_key, ranges.key, scheme.as_json())


@stage("scales")
def choose_scales(run: Run, plan: QuantPlan, model: Model, ranges: Ranges) -> ChosenScales:
    key = scales_key(model, ranges, plan.scheme)
    entry = run.entry("scales", key)
    run.cached = entry.ensure(
        lambda folder: compute_scales(model.checkpoint, plan.scheme, ranges.activations, run.progress).save(folder)
    )
    return ChosenScales(key, load_scales(entry.folder))
