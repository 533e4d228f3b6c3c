"""Write one safetensors file of any size from front to back, a piece at a time, and go on with it after a kill."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from kiln.core.checkpoint.mapped import TORCH_DTYPES
from kiln.core.disk.files import write_json
from kiln.core.errors import KilnError, WriteError

NOTE_SUFFIX = ".written"
NOTE_EVERY_BYTES = 256 << 20
_READ_BYTES = 8 << 20

Entries = Mapping[str, tuple[str, tuple[int, ...]]]  # name -> dtype, as safetensors spells it, and shape


def entry_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * TORCH_DTYPES[dtype].itemsize


def write_streamed(
    path: Path,
    entries: Entries,
    metadata: dict[str, str],
    pieces_of: Callable[[str], Iterable[Tensor]],
    advance: Callable[[int], None] = lambda size: None,
) -> str:
    """Returns the file's SHA-256. `pieces_of` gives a tensor's bytes in order, cut at the same places every time.

    A note beside the file says how much of it is written, and with which hash. The caller removes that in the end.
    """
    # Wide dtypes go first, which aligns every tensor without a gap.
    names = sorted(entries, key=lambda name: (-TORCH_DTYPES[entries[name][0]].itemsize, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    try:
        with path.open("r+b") as file, ThreadPoolExecutor(1) as disk:  # one piece is stored while the next is made
            stream, header = _Stream(file, path.with_name(path.name + NOTE_SUFFIX)), _header(names, entries, metadata)
            kept, position = stream.size, len(header)
            storing = disk.submit(stream.append, b"" if kept else header)
            for name in names:
                end = position + entry_bytes(*entries[name])
                if end <= kept:
                    advance(end - position)
                    position = end
                    continue
                for piece in pieces_of(name):
                    position += piece.nbytes
                    if position > kept:
                        data = piece.contiguous().view(-1).view(torch.uint8).numpy()
                        storing.result()
                        storing = disk.submit(stream.append, data)
                    advance(piece.nbytes)
                if position != end:
                    raise KilnError(f"{name} came to {position - end:+d} bytes against its planned size in {path}.")
            storing.result()
            stream.note()
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror}. Make room on the disk and run again.") from None
    return str(stream.digest.hexdigest())


class _Stream:
    """Keeps what the note vouches for, if the bytes still have that hash, and appends to it."""

    def __init__(self, file: BinaryIO, note: Path) -> None:
        self._file, self._note = file, note
        try:
            earlier = json.loads(note.read_bytes())
            claimed, expected = int(earlier["bytes"]), earlier["sha256"]
        except (OSError, ValueError, KeyError, TypeError):
            claimed, expected = 0, None
        self.digest, self.size = hashlib.sha256(), 0
        while self.size < claimed and (data := file.read(min(_READ_BYTES, claimed - self.size))):
            self.digest.update(data)
            self.size += len(data)
        if self.digest.hexdigest() != expected:
            self.digest, self.size = hashlib.sha256(), 0
        self._noted = file.seek(self.size)
        file.truncate()

    def append(self, data: Any) -> None:
        self._file.write(data)
        self.digest.update(data)
        self.size += len(data)
        if self.size - self._noted >= NOTE_EVERY_BYTES:
            self.note()

    def note(self) -> None:
        self._file.flush()
        write_json(self._note, {"bytes": self.size, "sha256": self.digest.hexdigest()})
        self._noted = self.size


def _header(names: list[str], entries: Entries, metadata: dict[str, str]) -> bytes:
    described: dict[str, Any] = {"__metadata__": metadata}
    position = 0
    for name in names:
        (dtype, shape), start = entries[name], position
        position += entry_bytes(dtype, shape)
        described[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, position]}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text
