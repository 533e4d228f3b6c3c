"""Keep activations between layers on disk. That bounds memory to one batch, and lets a killed run resume."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from kiln.core.calibration.statistics import Statistics, load_statistics
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.ledger import Ledger


class Journal:
    """The files of the last finished step. A step is one layer of one round, and reads what the one before wrote."""

    def __init__(self, folder: Path) -> None:
        self._ledger = Ledger(folder, "steps")
        self._writer = ThreadPoolExecutor(1)
        self._committing: Future[None] = self._writer.submit(lambda: None)

    def resume(self) -> tuple[Statistics, int]:
        """The statistics so far and the next step; empty and 0 if nothing whole was left."""
        for step, batches in sorted(filter(None, self._ledger.notes.values()), reverse=True):
            files = {self._file(step, name) for name in ("statistics", *(f"batch{n}" for n in range(batches)))}
            if files <= self._ledger.notes.keys():
                self._ledger.remove(*self._ledger.notes.keys() - files)
                return load_statistics(self._file(step, "statistics")), step + 1
        self._ledger.remove(*self._ledger.notes)  # or a commit would delete them after they have been written anew
        return Statistics(), 0

    def read(self, step: int, batch: int) -> Tensor:
        return load_file(self._file(step, f"batch{batch}"))["hidden"]

    def write(self, step: int, batch: int, hidden: Tensor) -> None:
        save_tensors({"hidden": hidden.cpu().contiguous()}, self._file(step, f"batch{batch}"), {"format": "pt"})

    def commit(self, step: int, statistics: Statistics) -> None:
        """Enter a step as finished. Returns at once: its files are hashed while the next layer loads."""
        self._committing.result()
        self._committing = self._writer.submit(self._enter, step, statistics.snapshot())

    def close(self) -> None:
        self._writer.shutdown()
        self._committing.result()

    def _enter(self, step: int, statistics: Statistics) -> None:
        batches, state = list(self._ledger.folder.glob(f"step{step}-batch*")), self._file(step, "statistics")
        for path in batches:
            self._ledger.add(path)
        statistics.save(state)
        self._ledger.add(state, [step, len(batches)])
        self._ledger.remove(*self._ledger.notes.keys() - {state, *batches})

    def _file(self, step: int, name: str) -> Path:
        return self._ledger.folder / f"step{step}-{name}.safetensors"
