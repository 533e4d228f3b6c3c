"""Measure how far suspect scales clip. One that is far too small can cost less than a benchmark resolves."""

from kiln.core.bundle.manifest import Bundle
from kiln.core.drift.fit import measure_fit
from kiln.core.evaluation.checks import Check
from kiln.core.evaluation.datasets import Datasets
from kiln.core.evaluation.diagnosis import ScaleFault, suspect_scales
from kiln.core.host.card_locks import hold_device
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.planning.plan import Plan
from kiln.tasks.runtime.tracked_run import TrackedRun

SAMPLES = 16


def check_scales(
    run: TrackedRun, plan: Plan, bundle: Bundle, source: Checkpoint, datasets: Datasets
) -> tuple[list[Check], list[ScaleFault]]:
    """The check, if any scale is suspect, and the faults that remain. Text runs through the bundle's own weights."""
    faults = suspect_scales(bundle.folder, bundle.manifest, source)
    suspects = {fault.module for fault in faults if fault.is_below_due}
    if not suspects:
        return [], faults
    sets = [drawn.sequences for drawn in (datasets.calibration, datasets.evaluation) if drawn]
    samples = [tokens for drawn in sets for tokens in drawn[: SAMPLES // len(sets)]]
    with hold_device(plan.quant.device):
        fit = measure_fit(bundle.folder, samples, plan.quant.device, run.progress)
    overshoots = {module: 1 / tally.headroom for module, tally in fit.modules.items() if module in suspects}
    worst = max(overshoots, key=overshoots.__getitem__)
    limit = plan.recipe.gate.max_scale_overshoot
    name, key = f"overshoot of the scale at {worst}", "gate.max_scale_overshoot"
    check = Check(name, overshoots[worst], "at most", limit, subject="scales", key=key)
    return [check], [fault for fault in faults if fault.module not in overshoots or overshoots[fault.module] > 1]
