"""Stage `measure`: run the samples through the model, a layer at a time."""

import logging
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

from kiln.core.bundle.manifest import NO_DATA, DataRecord
from kiln.core.bundle.ranges import Ranges
from kiln.core.calibration.batching import differing_first
from kiln.core.calibration.convergence import StopRule, convergence_curve, plot_convergence
from kiln.core.calibration.measure import measure_to_file
from kiln.core.calibration.rounds import MeasureSettings
from kiln.core.calibration.split import measure_in_parts
from kiln.core.calibration.statistics import Statistics, load_statistics
from kiln.core.choices import Target
from kiln.core.data.samples import Samples
from kiln.core.disk.cache import input_key
from kiln.core.disk.files import fingerprint
from kiln.core.host.card_locks import hold_device
from kiln.core.inc.module_names import vllm_names
from kiln.core.inc.nodes import Nodes, fill_idle_experts
from kiln.core.inc.rank_nodes import rank_nodes
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.core.quantization.ranges import ActivationRanges, measured_ranges
from kiln.tasks.reporting.ranges import log_plot, report_ranges
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)

STATISTICS_FILE = "statistics.safetensors"
UNMEASURED = Ranges("", NO_DATA, ActivationRanges(), lambda size: [])


@stage("measure")
def measure_ranges(run: Run, plan: QuantPlan, model: Model, samples: Samples) -> Ranges:
    config, target = plan.measure, plan.scheme.target
    stop = StopRule(target, config.settle_tolerance) if plan.stops_when_settled else None
    context, sequences = model.checkpoint.context, samples.sequences
    settings = MeasureSettings(plan.device, config.batch_size, config.round_samples, stop, context, plan.bf16)
    order = differing_first(sequences) if stop else range(len(sequences))
    sequences = [sequences[at] for at in order]
    # How samples are batched changes no range, and the target matters only in deciding when to stop.
    rule = stop and [asdict(stop), config.round_samples]
    key = input_key("measure", model.values_key, samples.fingerprint(), plan.device, plan.bf16, rule)
    journal = run.entry("journal", fingerprint(key, asdict(replace(settings, context=None)))).folder

    def build(folder: Path) -> None:
        output = folder / STATISTICS_FILE
        if (workers := plan.workers) > 1:
            spread = run.spread(workers, model, journal.name, plan.device)
            measure_in_parts(model.checkpoint, sequences, settings, journal, output, spread, workers, run.progress)
            return
        with hold_device(plan.device):
            measure_to_file(model.checkpoint.folder, sequences, settings, journal, output, run.progress)

    entry = run.entry("measure", key)
    run.cached = entry.ensure(build)
    run.tracker.artifact(entry.folder / STATISTICS_FILE, "measurements")
    statistics = load_statistics(entry.folder / STATISTICS_FILE)

    @cache
    def ranks(size: int) -> list[Nodes]:
        expert_parallel = plan.layout.expert_parallel
        return fill_idle_experts(rank_nodes(plan.architecture, statistics, target, size, expert_parallel))

    data = DataRecord(fingerprint=samples.fingerprint(), samples=statistics.samples, measured_on=statistics.device)
    ranges = Ranges(
        key, data, measured_ranges(plan.architecture, statistics), ranks, frozenset(order[: statistics.samples])
    )
    if statistics.samples < samples.used:
        log.info("The scales had settled after %d of the %d samples.", statistics.samples, samples.used)
    run.tracker.tags(
        {
            "kiln.measured_on": statistics.device,
            "kiln.measured_in": "bf16" if plan.bf16 or plan.device != "cpu" else "float32",
        }
    )
    _report_convergence(run, statistics, target, key)
    _report_experts(run, statistics, vllm_names(plan.architecture))
    report_ranges(run, plan, ranges)
    return ranges


def _report_convergence(run: Run, statistics: Statistics, target: Target, key: str) -> None:
    tracker, curve = run.tracker, convergence_curve(statistics, target)
    tracker.metrics({"calibration/samples_measured": statistics.samples})
    tracker.series(
        {
            "settling/final_share": {point.samples: point.final_share for point in curve},
            "settling/growth": {point.samples: point.growth for point in curve},
        }
    )
    log_plot(run, "settling.png", [key, target], lambda path: plot_convergence(curve, path))
    if halfway := [point for point in curve if 2 * point.samples <= statistics.samples]:
        share = f"{halfway[-1].final_share:.1%}"
        log.info("%s of the activation scales had their final value after %d samples.", share, halfway[-1].samples)


def _report_experts(run: Run, statistics: Statistics, labels: dict[str, str]) -> None:
    tokens = {labels[key.removesuffix("/tokens")]: counts.tolist() for key, counts in statistics.counts.items()}
    if not tokens:
        return
    tracker, counts = run.tracker, [count for layer in tokens.values() for count in layer]
    tracker.json("measurements/tokens_per_expert.json", tokens)
    tracker.metrics({"calibration/idle_experts": counts.count(0), "calibration/fewest_expert_tokens": min(counts)})
    if 0 in counts:
        log.warning(
            "%d of %d experts saw no token, and take the widest range in their layer. More varied data reaches more.",
            counts.count(0),
            len(counts),
        )
