"""Write a checkpoint's tensors in shards small enough to hold in memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kiln.core.checkpoint.files import SINGLE_FILE, WEIGHTS_INDEX
from kiln.core.checkpoint.tensors import read_header
from kiln.core.disk.files import link_or_copy, write_json
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import WriteError
from kiln.core.progress import Progress, no_progress

SHARD_BYTES = 192 << 20
LEAST_LINKED_BYTES = 16 << 20  # a smaller file is not worth a shard of its own


@dataclass(frozen=True)
class LazyTensors:
    """Tensors that go into one shard. They are made only if that shard is not written yet."""

    sizes: dict[str, int]  # name -> bytes
    make: Callable[[], dict[str, Tensor]]

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def without(self, names: set[str]) -> "LazyTensors":
        sizes = {name: size for name, size in self.sizes.items() if name not in names}
        return LazyTensors(sizes, lambda: {name: one for name, one in self.make().items() if name not in names})


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write a safetensors file. Give one entry of `metadata`: several come in no fixed order, and change the hash."""
    try:
        save_file(tensors, path, metadata=metadata)
    except SafetensorError as error:
        raise WriteError(f"Cannot write {path}: {error}. Make room on the disk and run again.") from None
    # safetensors may write through a private temporary file, and vLLM often runs as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)


def write_shards(
    entries: Sequence[LazyTensors],
    folder: Path,
    ledger: Ledger,
    progress: Progress = no_progress,
    ready_files: Sequence[Path] = (),
) -> None:
    """`ready_files` hold some of the entries' tensors already. The large ones become shards as they are."""
    ready = {path: read_header(path).keys() for path in ready_files if path.stat().st_size >= LEAST_LINKED_BYTES}
    linked = {name for names in ready.values() for name in names}
    shards = _fill_shards([entry.without(linked) for entry in entries if not entry.sizes.keys() <= linked])
    count, total = len(shards) + len(ready), sum(len(entry.sizes) for entry in entries)
    files = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    weight_map: dict[str, str] = {}
    folder.mkdir(parents=True, exist_ok=True)

    def store(tensors: dict[str, Tensor], path: Path) -> None:
        save_tensors(tensors, path, {"format": "pt"})
        ledger.add(path)

    for file, (path, names) in zip(files, ready.items(), strict=False):
        progress(len(weight_map), total, "tensors")
        if not ledger.has(folder / file):
            link_or_copy(path, folder / file)
            ledger.add(folder / file)
        weight_map |= dict.fromkeys(names, file)
    with ThreadPoolExecutor(1) as disk:  # one shard is written and hashed while the next is made
        storing = disk.submit(lambda: None)
        for file, shard in zip(files[len(ready) :] if count > 1 else [SINGLE_FILE], shards, strict=True):
            if not ledger.has(folder / file):
                tensors: dict[str, Tensor] = {}
                for entry in shard:
                    progress(len(weight_map) + len(tensors), total, "tensors")
                    tensors |= {name: tensor.contiguous() for name, tensor in entry.make().items()}
                storing.result()
                storing = disk.submit(store, tensors, folder / file)
            weight_map |= {name: file for entry in shard for name in entry.sizes}
        storing.result()
    if count > 1:
        total_size = sum(entry.nbytes for entry in entries)
        write_json(folder / WEIGHTS_INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _fill_shards(entries: Sequence[LazyTensors]) -> list[list[LazyTensors]]:
    shards: list[list[LazyTensors]] = [[]]
    filled = 0
    for entry in entries:
        if filled and filled + entry.nbytes > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.nbytes
    return shards
