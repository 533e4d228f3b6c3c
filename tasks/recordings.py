"""Stages `postprocess`, `unify` and `expand`: in place of measuring, fit recordings from cards to this release."""

import logging
from dataclasses import dataclass
from pathlib import Path

from kiln.core.bundle.manifest import DataRecord
from kiln.core.bundle.ranges import Ranges
from kiln.core.disk.cache import input_key
from kiln.core.inc.expand import expand
from kiln.core.inc.nodes import Nodes, fill_idle_experts, idle_experts
from kiln.core.inc.postprocess import postprocess
from kiln.core.inc.recorded import check_recording, is_expert_parallel, recorded_ranges, with_current_names
from kiln.core.inc.selection import selected_nodes
from kiln.core.inc.unify import unify
from kiln.core.models.pinned import Model
from kiln.core.planning.quantization import QuantPlan
from kiln.tasks.reporting.ranges import report_ranges
from kiln.tasks.runtime.run import Run, stage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recorded:
    folder: Path
    fingerprint: str
    ranks: list[Nodes]
    expert_parallel: bool


@stage("postprocess")
def postprocess_recordings(run: Run, plan: QuantPlan) -> Recorded:
    assert plan.recording and plan.measure.recordings, "the flow calls this only with recordings"
    folder = Path(plan.measure.recordings)
    ranks = [postprocess(with_current_names(nodes, plan.architecture)) for nodes in plan.recording.ranks]
    return Recorded(folder, plan.recording.fingerprint(), ranks, is_expert_parallel(ranks, plan.architecture, folder))


@stage("unify")
def unify_recordings(run: Run, plan: QuantPlan, model: Model, recorded: Recorded) -> Nodes:
    """Merge all ranks into one: a bundle has one scale for a matrix, however many cards it is spread over."""
    whole = unify(recorded.ranks, 1, expert_parallel=recorded.expert_parallel)[0]
    check_recording(whole, model.checkpoint, selected_nodes(plan.scheme, plan.architecture), recorded.folder)
    if idle := len(idle_experts(whole)):
        log.warning("%d experts saw no token, and take the widest range in their layer.", idle)
    return whole


@stage("expand")
def expand_recordings(run: Run, plan: QuantPlan, recorded: Recorded, whole: Nodes) -> Ranges:
    expert_parallel = plan.layout.expert_parallel

    def ranks(size: int) -> list[Nodes]:
        if len(recorded.ranks) % size == 0 and (size == 1 or recorded.expert_parallel == expert_parallel):
            return fill_idle_experts(unify(recorded.ranks, size, expert_parallel=recorded.expert_parallel))
        # The whole model's maxima bound those of any share of it.
        return fill_idle_experts(expand(whole, size) if expert_parallel else [whole] * size)

    data = DataRecord(fingerprint=recorded.fingerprint, samples=None, measured_on="recordings")
    activations = recorded_ranges(plan.architecture, ranks(1)[0])
    ranges = Ranges(input_key("recordings", recorded.fingerprint), data, activations, ranks)
    run.tracker.tags({"kiln.measured_on": data.measured_on, "kiln.calibration_data": data.fingerprint})
    report_ranges(run, plan, ranges)
    return ranges
