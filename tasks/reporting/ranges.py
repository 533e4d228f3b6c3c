"""The ranges that scales follow from, whether Kiln measured them or cards did, and their report in MLflow."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from kiln.core.bundle.manifest import DataRecord
from kiln.core.calibration.report import clipped_modules, describe_clipping, plot_ranges
from kiln.core.disk.cache import KILN_VERSION
from kiln.core.disk.files import fingerprint
from kiln.core.inc.nodes import Nodes
from kiln.core.planning.quantization import QuantPlan
from kiln.tasks.runtime.run import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ranges:
    key: str  # the hash of all that decides them
    data: DataRecord
    ranks: Callable[[int], list[Nodes]]  # for a card count, each rank's nodes
    maxima: dict[str, Tensor] | None = None  # by channel; cards do not record those

    @cached_property
    def whole(self) -> Nodes:
        return self.ranks(1)[0]

    def quantized(self, plan: QuantPlan) -> Nodes:
        selected = set(plan.scheme.selected_modules(plan.architecture))
        return {name: node for name, node in self.whole.items() if name in selected}


def report_ranges(run: Run, plan: QuantPlan, ranges: Ranges) -> None:
    scheme = plan.scheme
    clipped = clipped_modules(ranges.quantized(plan), scheme.method, scheme.device)
    if clipped:
        log.warning("%s", describe_clipping(clipped, scheme.device))
        table = {name: {"largest": largest, "limit": limit} for name, (largest, limit) in clipped.items()}
        run.tracker.json("measurements/clipped.json", table)
    run.tracker.metrics({"calibration/clipped_modules": len(clipped)})
    log_plot(
        run, "ranges.png", [ranges.key, scheme.target], lambda path: plot_ranges(ranges.whole, scheme.device, path)
    )


def log_plot(run: Run, name: str, inputs: list[str], draw: Callable[[Path], None]) -> None:
    """Cached, because drawing takes longer than all the rest of a stage that is reused."""
    if not run.tracker.is_recording:
        return
    entry = run.entry("plots", fingerprint(KILN_VERSION, name, inputs))
    entry.ensure(lambda folder: draw(folder / name))
    run.tracker.artifact(entry.folder / name, "plots")
