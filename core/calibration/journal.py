"""Keep activations between layers on disk. That bounds memory to one batch, and lets a killed run resume."""

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import load, load_file, save
from torch import Tensor

from kiln.core.calibration.statistics import Statistics
from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.ledger import Ledger

SIZE_BYTES = 8


class Journal:
    """The files of the last finished step. A step is one layer of one round, and reads what the one before wrote.

    Each step appends the statistics that it changed to one file, as a size and a safetensors document.
    """

    def __init__(self, folder: Path) -> None:
        self._ledger = Ledger(folder, "changes")
        self._changes = folder / "statistics"
        self._entered: dict[str, Tensor] = {}
        self._writer = ThreadPoolExecutor(1)
        self._committing: Future[None] = self._writer.submit(lambda: None)

    def resume(self) -> tuple[Statistics, int]:
        """The statistics so far and the next step; empty and 0 if nothing whole was left."""
        step, batches, samples_after_batch, tokens = self._ledger.notes.get(self._changes) or (-1, 0, [], 0)
        files = {self._changes, *(self._file(step, f"batch{n}") for n in range(batches))}
        if not files <= self._ledger.notes.keys():
            return self.start_again()
        self._ledger.remove(*self._ledger.notes.keys() - files)
        with self._changes.open("rb") as changes:
            while size := int.from_bytes(changes.read(SIZE_BYTES)):
                self._entered |= load(changes.read(size))
        statistics = Statistics(samples_after_batch=list(samples_after_batch), tokens=tokens)
        for name, values in self._entered.items():
            statistics.put(name, values)
        return statistics, step + 1

    def start_again(self) -> tuple[Statistics, int]:
        self._ledger.remove(*self._ledger.notes)  # or a commit would delete them after they have been written anew
        return Statistics(), 0

    def read(self, step: int, batch: int) -> Tensor:
        return load_file(self._file(step, f"batch{batch}"))["hidden"]

    def write(self, step: int, batch: int, hidden: Tensor) -> None:
        save_tensors({"hidden": hidden.cpu().contiguous()}, self._file(step, f"batch{batch}"), {"format": "pt"})

    def commit(self, step: int, statistics: Statistics) -> None:
        """Enter a step as finished. Returns at once: its files are hashed while the next layer loads."""
        self._committing.result()
        tensors = statistics.tensors()
        changed = {name: one.cpu().contiguous() for name, one in tensors.items() if one is not self._entered.get(name)}
        self._entered, counts = tensors, (list(statistics.samples_after_batch), statistics.tokens)
        self._committing = self._writer.submit(self._enter, step, changed, *counts)

    def close(self) -> None:
        self._writer.shutdown()
        self._committing.result()

    def _enter(self, step: int, changed: dict[str, Tensor], samples_after_batch: list[int], tokens: int) -> None:
        batches = list(self._ledger.folder.glob(f"step{step}-batch*"))
        for path in batches:
            self._ledger.add(path)
        document, digest = save(changed), self._ledger.running_digest(self._changes)
        digest.update(entry := len(document).to_bytes(SIZE_BYTES) + document)
        with self._changes.open("ab") as changes:
            changes.write(entry)
        self._ledger.add(self._changes, [step, len(batches), samples_after_batch, tokens], digest)
        self._ledger.remove(*self._ledger.notes.keys() - {self._changes, *batches})

    def _file(self, step: int, name: str) -> Path:
        return self._ledger.folder / f"step{step}-{name}.safetensors"
