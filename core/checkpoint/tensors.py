"""Read the tensors of a safetensors checkpoint one at a time."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kiln.core.checkpoint.source import SINGLE_FILE, read_weight_map
from kiln.core.errors import InputError

# Others are left to the library.
_MAPPED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class TensorInfo:
    file: str
    dtype: str  # as safetensors spells it: BF16, F8_E4M3
    shape: tuple[int, ...]
    offset: int  # of its bytes in the file
    nbytes: int


class TensorFiles:
    """The tensors of a checkpoint's files. Each read maps its file anew, so the pages go with the tensor.

    The library would parse the header each time, which for a shard with thousands of experts takes milliseconds.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        weight_map = read_weight_map(folder)
        self.files = sorted(set(weight_map.values())) or [SINGLE_FILE]
        self.info: dict[str, TensorInfo] = {}
        for file in self.files:
            for name, info in read_header(folder / file).items():
                if name not in self.info or weight_map.get(name) == file:  # the index decides between two copies
                    self.info[name] = info
        if missing := weight_map.keys() - self.info.keys():
            name = min(missing)
            raise InputError(f"{folder / weight_map[name]} lacks {name}, which the index puts there. Fetch it again.")

    def describe(self, name: str) -> TensorInfo:
        if name not in self.info:
            raise InputError(f"{self.folder} lacks the tensor {name}, which its config.json implies. Fetch it again.")
        return self.info[name]

    def read(self, name: str) -> Tensor:
        info = self.describe(name)
        path, dtype = self.folder / info.file, _MAPPED_DTYPES.get(info.dtype)
        try:
            if dtype is None or not info.nbytes or info.offset % dtype.itemsize:
                with safe_open(path, framework="pt") as opened:
                    return opened.get_tensor(name)
            mapped = torch.from_file(str(path), False, info.offset + info.nbytes, dtype=torch.uint8, device="cpu")
        except (SafetensorError, OSError, RuntimeError) as error:
            raise _unreadable(path, error) from None
        return mapped[info.offset :].view(dtype).view(info.shape)

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self.read(name)[start:stop]


def read_header(path: Path) -> dict[str, TensorInfo]:
    try:
        # The library checks every span. For torch it would also reserve memory for the whole file.
        with safe_open(path, framework="numpy") as checked, path.open("rb") as raw:
            length = int.from_bytes(raw.read(_LENGTH_BYTES), "little")
            header, names = json.loads(raw.read(length)), checked.keys()
    except (SafetensorError, OSError) as error:
        raise _unreadable(path, error) from None
    infos = {}
    for name in names:
        entry = header[name]
        begin, end = entry["data_offsets"]
        offset = _LENGTH_BYTES + length + begin
        infos[name] = TensorInfo(path.name, entry["dtype"], tuple(entry["shape"]), offset, end - begin)
    return infos


def _unreadable(path: Path, error: Exception) -> InputError:
    return InputError(
        f"{path} cannot be read as safetensors ({error}). It may be cut short, or a Git LFS pointer: fetch it again."
    )
