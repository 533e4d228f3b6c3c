"""Write one safetensors file of any size from front to back, a piece at a time, and go on with it after a kill."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kiln.core.checkpoint.tensors import TORCH_DTYPES
from kiln.core.disk.ledger import Ledger
from kiln.core.errors import KilnError, WriteError

ENTER_EVERY_BYTES = 256 << 20

Entries = Mapping[str, tuple[str, tuple[int, ...]]]  # name -> dtype, as safetensors spells it, and shape


def entry_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * TORCH_DTYPES[dtype].itemsize


def write_streamed(
    ledger: Ledger,
    path: Path,
    entries: Entries,
    metadata: dict[str, str],
    pieces_of: Callable[[str], Iterable[Tensor]],
    advance: Callable[[int], None] = lambda size: None,
) -> str:
    """Write what `ledger` does not yet have of the file, and return its SHA-256.

    `pieces_of` gives a tensor's bytes in order, cut at the same places every time.
    """
    # Wide dtypes go first, which aligns every tensor without a gap.
    names = sorted(entries, key=lambda name: (-TORCH_DTYPES[entries[name][0]].itemsize, name))
    path.parent.mkdir(parents=True, exist_ok=True)
    header, digest = _header(names, entries, metadata), ledger.running_digest(path)

    def append(data: Any) -> None:
        start = file.tell()
        file.write(data)
        digest.update(data)
        if file.tell() // ENTER_EVERY_BYTES > start // ENTER_EVERY_BYTES:
            file.flush()
            ledger.add(path, digest=digest)

    try:
        with path.open("ab" if ledger.has(path) else "wb") as file, ThreadPoolExecutor(1) as disk:
            kept, position = file.tell(), len(header)
            # One piece is stored while the next is made.
            storing = disk.submit(append, b"" if kept else header)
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
                        storing = disk.submit(append, data)
                    advance(piece.nbytes)
                if position != end:
                    raise KilnError(f"{name} came to {position - end:+d} bytes against its planned size in {path}.")
            storing.result()
        ledger.add(path, digest=digest)
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror}. Make room on the disk and run again.") from None
    return str(digest.hexdigest())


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
