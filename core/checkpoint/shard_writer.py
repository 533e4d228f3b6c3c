"""Write tensors as they come, in shards small enough to hold in memory."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from kiln.core.checkpoint.source import WEIGHTS_INDEX
from kiln.core.errors import KilnError
from kiln.core.files import write_json

SHARD_BYTES = 256 << 20


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """`metadata` should have one entry: safetensors writes several in no fixed order, which would change the hash."""
    try:
        save_file(tensors, path, metadata=metadata)
    except SafetensorError as error:
        raise KilnError(f"Cannot write {path}: {error}. Check that the disk has room.") from None
    # safetensors may write through a private temporary file, and vLLM often runs as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)


class ShardWriter:
    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._total_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These go into one shard."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > self._shard_bytes:
            self._flush()
        self._pending |= {name: tensor.contiguous() for name, tensor in tensors.items()}
        self._pending_bytes += size
        self._total_bytes += size

    def finish(self) -> None:
        """Give the shards their usual names, which hold the count, and write the index."""
        self._flush()
        count = len(self._shards)
        if count == 1:
            self._scratch(0).rename(self._folder / "model.safetensors")
            return
        weight_map: dict[str, str] = {}
        for index, names in enumerate(self._shards):
            file = f"model-{index + 1:05d}-of-{count:05d}.safetensors"
            self._scratch(index).rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        index_file = {"metadata": {"total_size": self._total_bytes}, "weight_map": weight_map}
        write_json(self._folder / WEIGHTS_INDEX, index_file)

    def _flush(self) -> None:
        save_tensors(self._pending, self._scratch(len(self._shards)), {"format": "pt"})
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0

    def _scratch(self, index: int) -> Path:
        return self._folder / f"shard-{index}"
