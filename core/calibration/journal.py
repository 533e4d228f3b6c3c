"""Activations between layers, kept on disk. That bounds memory to one batch, and lets a killed run resume."""

import shutil
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from kiln.core.calibration.statistics import Statistics, load_statistics
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.files import atomic_file
from kiln.core.errors import KilnError


class Journal:
    """A step is one layer of one round. Step n reads what step n - 1 wrote."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state = folder / "statistics.safetensors"
        self._checksums: dict[int, int] = {}  # by batch
        self._writer = ThreadPoolExecutor(1)
        self._committing: Future[None] | None = None

    def resume(self) -> tuple[Statistics, int]:
        """The statistics so far and the next step; empty and 0 if nothing whole was left."""
        try:
            statistics, note = load_statistics(self._state)
            stored = [_checksum(self._batch_file(note["step"], batch)) for batch in range(len(note["checksums"]))]
            if stored == note["checksums"] and note["statistics"] == _tables_checksum(statistics):
                return statistics, note["step"] + 1
        except (OSError, SafetensorError, KilnError, KeyError, ValueError, AttributeError):
            pass
        self.discard()
        self._folder.mkdir(parents=True)
        return Statistics(), 0

    def read(self, step: int, batch: int) -> Tensor:
        return load_file(self._batch_file(step, batch))["hidden"]

    def write(self, step: int, batch: int, hidden: Tensor) -> None:
        path = self._batch_file(step, batch)
        save_tensors({"hidden": hidden.cpu().contiguous()}, path, {"format": "pt"})
        self._checksums[batch] = _checksum(path)

    def commit(self, step: int, statistics: Statistics) -> None:
        """Returns at once: the state is written while the next layer loads."""
        checksums = [self._checksums[batch] for batch in range(len(self._checksums))]
        self._checksums = {}
        self._wait()
        self._committing = self._writer.submit(self._write_state, step, statistics.snapshot(), checksums)

    def close(self) -> None:
        self._writer.shutdown()
        self._wait()

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _wait(self) -> None:
        if self._committing:
            self._committing.result()

    def _write_state(self, step: int, statistics: Statistics, checksums: list[int]) -> None:
        note = {"step": step, "checksums": checksums, "statistics": _tables_checksum(statistics)}
        with atomic_file(self._state) as scratch:
            statistics.save(scratch, note)
        for path in self._folder.glob(f"step{step - 1}-*"):
            path.unlink()

    def _batch_file(self, step: int, batch: int) -> Path:
        return self._folder / f"step{step}-batch{batch}.safetensors"


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _tables_checksum(statistics: Statistics) -> int:
    checksum = 0
    for table in (statistics.maxima, statistics.counts, statistics.history):
        for key in sorted(table):
            checksum = zlib.crc32(table[key].cpu().contiguous().numpy().data, checksum)
    return checksum
