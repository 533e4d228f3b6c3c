"""Record in MLflow the scales of the bundle that was written. Tuning moves those that the stage `scales` chose."""

import math
import re
import tempfile
from dataclasses import fields
from pathlib import Path

from kiln.core.bundle.compressed.stored_scales import activation_ranges, read_stored_scales
from kiln.core.bundle.kinds import kind_of
from kiln.core.bundle.manifest import Manifest
from kiln.core.inc.module_names import checkpoint_names, vllm_names
from kiln.core.models.checkpoint import read_architecture
from kiln.core.quantization.ranges import Peaks
from kiln.core.quantization.scales import SCALES_FILE, ScaleRow, load_scales
from kiln.tasks.runtime.recorder import Recorder

FOLDER = "scales"
RANGES_TAG = "kiln.ranges_of"  # the weights whose measured ranges a run has recorded


def log_bundle_scales(tracker: Recorder, folder: Path, manifest: Manifest, known: Peaks | None) -> None:
    """Record the scales. Without `known` ranges, those of the run that made these very weights are used, if any."""
    if not (tracker.is_recording and kind_of(manifest).has_own_scales and manifest.scale_method):
        return
    architecture = read_architecture(folder)
    ranges = _makers_ranges(tracker, manifest, checkpoint_names(architecture)) if known is None else known
    scales, labels = read_stored_scales(folder, manifest, ranges), vllm_names(architecture)
    with tempfile.TemporaryDirectory() as scratch:
        scales.save(Path(scratch), labels)
        tracker.artifact(Path(scratch), FOLDER)
    rows = scales.renamed_rows(labels)
    columns = {column.name: [getattr(row, column.name) for row in rows] for column in fields(ScaleRow)}
    for name in (f"{FOLDER}/table.json", "scales.json"):  # MLflow's Compare lists only files at the top
        tracker.table(name, columns)
    headrooms = [row.headroom for row in rows]
    least = {"scales/least_headroom": min(headrooms)} if headrooms and not any(map(math.isnan, headrooms)) else {}
    tracker.metrics({"scales/count": len(rows)} | least)
    tracker.series(_by_layer(rows))
    if known is not None:
        tracker.tags({RANGES_TAG: manifest.model_fingerprint})


def _makers_ranges(tracker: Recorder, manifest: Manifest, version_1_names: dict[str, str]) -> Peaks:
    with tempfile.TemporaryDirectory() as scratch:
        path = tracker.earlier_artifact(
            RANGES_TAG, manifest.model_fingerprint, f"{FOLDER}/{SCALES_FILE}", Path(scratch)
        )
        return activation_ranges(load_scales(path.parent, version_1_names)) if path else {}


def _by_layer(rows: list[ScaleRow]) -> dict[str, dict[int, float]]:
    """Series for MLflow's charts, with the layer as the step. Experts give their largest, if all are known."""
    values: dict[tuple[str, int], list[float]] = {}
    for row in (row for row in rows if row.quantity != "weight"):
        if match := re.search(r"layers\.(\d+)\.(?:.*\.)?([a-z]\w*)(?:\.\d+)?$", row.module):
            part = match[2] if row.quantity == "input" else row.quantity
            for key, value in ((f"layer_scale/{part}", row.scale), (f"layer_range/{part}", row.maxabs)):
                values.setdefault((key, int(match[1])), []).append(value)
    series: dict[str, dict[int, float]] = {}
    for (key, layer), some in values.items():
        if not any(map(math.isnan, some)):
            series.setdefault(key, {})[layer] = max(some)
    return series
