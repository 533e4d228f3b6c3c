"""Record the ranges that scales follow from: what would clip, and plots."""

import logging
from collections.abc import Callable
from pathlib import Path

from kiln.core.bundle.ranges import Ranges
from kiln.core.disk.cache import KILN_VERSION
from kiln.core.disk.files import fingerprint
from kiln.core.inc.report import clipped_modules, describe_clipping, plot_ranges
from kiln.core.inc.selection import only_selected
from kiln.core.planning.quantization import QuantPlan
from kiln.tasks.runtime.run import Run

log = logging.getLogger(__name__)


def report_ranges(run: Run, plan: QuantPlan, ranges: Ranges) -> None:
    scheme, whole = plan.scheme, ranges.ranks(1)[0]
    clipped = clipped_modules(only_selected(whole, scheme, plan.architecture), scheme.method, scheme.device)
    clipped = clipped if scheme.is_fp8 else {}
    if clipped:
        log.warning("%s", describe_clipping(clipped, scheme.device))
        table = {name: {"largest": largest, "limit": limit} for name, (largest, limit) in clipped.items()}
        run.tracker.json("measurements/clipped.json", table)
    run.tracker.metrics({"calibration/clipped_modules": len(clipped)})
    log_plot(run, "ranges.png", [ranges.key, scheme.target], lambda path: plot_ranges(whole, scheme.device, path))


def log_plot(run: Run, name: str, inputs: list[str], draw: Callable[[Path], None]) -> None:
    """Record a plot. It is cached, because drawing takes longer than all the rest of a stage that is reused."""
    if not run.tracker.is_recording:
        return
    entry = run.entry("plots", fingerprint(KILN_VERSION, name, inputs))
    entry.ensure(lambda folder: draw(folder / name))
    run.tracker.artifact(entry.folder / name, "plots")
