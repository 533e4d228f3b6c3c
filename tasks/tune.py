"""Stage `tune`: round the weights so that the model's output changes least."""

import logging
from contextlib import nullcontext
from dataclasses import asdict, replace

from kiln.core.bundle.ranges import Ranges
from kiln.core.data.samples import Samples
from kiln.core.disk.cache import input_key
from kiln.core.disk.files import fingerprint
from kiln.core.host.card_locks import hold_device
from kiln.core.inc.module_names import vllm_names
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.core.quantization.groups import fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.tuning.overrides import REPORT_FILE, Overrides
from kiln.core.quantization.tuning.report import TuneReport
from kiln.core.quantization.tuning.settings import TuneSettings
from kiln.core.quantization.tuning.tune import tune_weights
from kiln.core.quantization.tuning.tuned_ranges import tuned_ranges
from kiln.tasks.runtime.run import Run, stage
from kiln.tasks.scales import ChosenScales, scales_key

log = logging.getLogger(__name__)


@stage("tune")
def tune_rounding(
    run: Run, plan: QuantPlan, model: Model, samples: Samples, ranges: Ranges, chosen: ChosenScales
) -> ChosenScales:
    settings, channels = TuneSettings(plan.device, plan.config.effort, plan.bf16), ranges.activations.channels
    # Neither the cache nor INC's lists change a weight, so schemes that differ only in those share their tuning.
    scheme = replace(plan.scheme, kv_cache="bf16", inc_lists={}, inc_options=())
    scheme = scheme if scheme.needs_method else replace(scheme, scale_method="maxabs_hw")
    scales = Scales(chosen.scales.tensors, [row for row in chosen.scales.rows if row.quantity in ("weight", "input")])
    inputs = scales_key(model, ranges, scheme), model.tokenizer_key, samples.fingerprint()
    key = input_key("tune", *inputs, asdict(settings))
    entry = run.entry("tune", key)

    def progress(done: float, total: int, unit: str) -> None:
        run.cached = False
        run.progress(done, total, unit)

    # What measuring has left comes first: no sample then goes through the model twice, and smoothing sees more ranges.
    texts = [text for at, text in sorted(enumerate(samples.sequences), key=lambda pair: pair[0] in ranges.measured)]
    is_split = plan.workers > 1 and not plan.architecture.shares_cache  # a worker would lack the shared keys
    spread = run.spread(plan.workers, model, key, plan.device) if is_split else None
    # Tuning checks its own files, and keeps each finished layer even after Ctrl-C.
    with entry.locked(), nullcontext() if spread else hold_device(plan.device):
        run.cached = True
        arguments = (model.checkpoint, scheme, scales, texts, settings, entry.folder, progress)
        report = tune_weights(*arguments, channels=channels, spread=spread, workers=plan.workers)
    overrides = Overrides(entry.folder)
    run.tracker.json(f"tuning/{REPORT_FILE}", report.as_json(vllm_names(plan.architecture)))
    _report(run, report, overrides, chosen)
    moved = tuned_ranges(fused_groups(model.checkpoint, plan.scheme), overrides, report, channels)
    return replace(chosen, key=fingerprint(chosen.key, [key]), overrides=overrides, moved_ranges=moved, tuning_key=key)


def _report(run: Run, report: TuneReport, overrides: Overrides, chosen: ChosenScales) -> None:
    tracker = run.tracker
    single = (name for name, scale in chosen.scales.tensors.items() if name in overrides and scale.numel() == 1)
    pairs = {name: (float(chosen.scales.tensors[name]), float(overrides[name])) for name in single}
    moved = {name: {"measured": before, "stored": after} for name, (before, after) in pairs.items() if before != after}
    tracker.json("tuning/moved_scales.json", moved)
    tracker.metrics({"tuning/error_ratio": report.error_ratio, "tuning/fallbacks": len(report.fallbacks)})
    tracker.series({"tuning/layer_error_ratio": dict(enumerate(layer.error_ratio for layer in report.layers))})
    log.info(
        "On held-out text the matrices' error is %.2f of plain rounding's; %d are left at plain rounding.",
        *(report.error_ratio, len(report.fallbacks)),
    )
