"""The speed of writing weights with the preset `intel`, beside copying and hashing the source.

    .venv/bin/python benchmarks/prepare.py [MODEL]

Kiln's time covers choosing the weights' scales, rounding, writing and hashing. Both read from a warm page cache, take
turns, and keep their best of three. The exit status is 1 if the goal is missed.
"""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from processes import report

from kiln.core.bundle.compressed.weights import write_checkpoint
from kiln.core.calibration.measure import measure
from kiln.core.calibration.rounds import MeasureSettings
from kiln.core.checkpoint.source import locate_model
from kiln.core.disk.files import file_sha256
from kiln.core.disk.ledger import Ledger
from kiln.core.inc.selection import resolve_scheme
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.ranges import measured_ranges
from kiln.core.quantization.scales import compute_scales
from kiln.core.recipe import Quantization

REPEATS = 3


def timed(write: Callable[[Path], None]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        write(Path(folder))
        return time.perf_counter() - start


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> int:
    checkpoint = Checkpoint(locate_model(model).fetch())
    scheme = resolve_scheme(Quantization(preset="intel"), "gaudi2", checkpoint.architecture)
    with tempfile.TemporaryDirectory() as journal:  # the ranges decide no timing, so a few tokens will do
        statistics = measure(checkpoint, [list(range(16))], MeasureSettings(), Path(journal) / "journal")
    ranges = measured_ranges(checkpoint.architecture, statistics)

    def copy(folder: Path) -> None:
        for name in checkpoint.files:
            file_sha256(shutil.copyfile(checkpoint.folder / name, folder / name))

    def prepare(folder: Path) -> None:
        ledger = Ledger(folder, "benchmark")
        write_checkpoint(checkpoint, scheme, compute_scales(checkpoint, scheme, ranges), {}, ledger)
        ledger.digests()

    copying, preparing = map(min, zip(*[(timed(copy), timed(prepare)) for _ in range(REPEATS)], strict=True))
    print(model)
    report("copy and hash the source", copying, "s")
    report("scales, weights and hashes", preparing, "s")
    return 0 if report("speed, as a share of copying", copying / preparing, "x", at_least=0.5) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
