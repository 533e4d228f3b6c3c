"""Read the tensors of a checkpoint one at a time."""

import errno
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kiln.core.checkpoint.files import MISTRALS_OWN, read_weight_map, weight_files
from kiln.core.checkpoint.mapped import map_bytes
from kiln.core.errors import InputError, KilnError

TORCH_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.uint8,  # an exponent, which must never be converted as a number
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class TensorInfo:
    file: str
    dtype: str  # as safetensors spells it: BF16, F8_E4M3
    shape: tuple[int, ...]
    offset: int  # of its bytes in the file
    nbytes: int

    @classmethod
    def of(cls, tensor: Tensor, file: str) -> "TensorInfo":
        names = {dtype: name for name, dtype in TORCH_DTYPES.items()}
        return cls(file, names.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape), 0, tensor.nbytes)


class Tensors(ABC):
    folder: Path
    files: list[str]
    info: dict[str, TensorInfo]

    @abstractmethod
    def read(self, name: str) -> Tensor: ...

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        return self.read(name)[start:stop]

    def describe(self, name: str) -> TensorInfo:
        if name not in self.info:
            raise InputError(
                f"{self.folder} lacks the tensor {name}, which its config.json implies. "
                "The folder needs every shard of the model, and that model's own config.json."
            )
        return self.info[name]

    def _gather(self, by_file: dict[str, dict[str, TensorInfo]], weight_map: dict[str, str]) -> None:
        self.files, self.info = list(by_file), {}
        for file, infos in by_file.items():
            for name, info in infos.items():
                if name in self.info:  # vLLM would load both, whatever an index says
                    raise InputError(
                        f"{self.folder} has {name} in both {self.info[name].file} and {file}. "
                        "Remove the files that are not of this model."
                    )
                self.info[name] = info
        if missing := weight_map.keys() - self.info.keys():
            name = min(missing)
            raise InputError(
                f"{self.folder / weight_map[name]} lacks {name}, which the index puts there. "
                "If the index is of an earlier save, remove it."
            )


class TensorFiles(Tensors):
    """The tensors of safetensors files. Each read maps its bytes anew, so the pages go with the tensor.

    The library would parse the header each time, which for a shard with thousands of experts takes milliseconds.
    """

    def __init__(self, folder: Path, files: list[str] | None = None) -> None:
        self.folder = folder
        if not (chosen := files or weight_files(folder)):
            if any(folder.glob(MISTRALS_OWN)):
                raise InputError(
                    f"{folder} has weights only in Mistral's own format. Give the model in transformers' format."
                )
            raise InputError(
                f"{folder} has no weights. Give the folder with its .safetensors or pytorch_model.bin files."
            )
        self._gather({file: read_header(folder / file) for file in chosen}, {} if files else read_weight_map(folder))

    def read(self, name: str) -> Tensor:
        return self.read_rows(name, 0, None)

    def read_rows(self, name: str, start: int, stop: int | None) -> Tensor:
        if (info := self.describe(name)).dtype not in TORCH_DTYPES:
            raise InputError(f"{name} is stored as {info.dtype}, which Kiln cannot read. Give the model in BF16.")
        return map_rows(self.folder, info, start, stop, writable=True)


def map_rows(
    folder: Path, info: TensorInfo, start: int = 0, stop: int | None = None, *, writable: bool = False
) -> Tensor:
    """Some rows of a tensor. Unless they are `writable`, which counts against memory, a write ends the process."""
    rows, dtype = info.shape[0] if info.shape else 1, TORCH_DTYPES[info.dtype]
    count = max(min(rows if stop is None else stop, rows) - start, 0)
    shape = (count, *info.shape[1:]) if info.shape else ()
    if not (info.nbytes and count):
        return torch.zeros(shape, dtype=dtype, device="cpu")
    offset, size = info.offset + info.nbytes // rows * start, info.nbytes // rows * count
    try:
        raw = map_bytes(folder / info.file, offset, size, writable=writable)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise KilnError(
                f"There is no memory left to read {folder / info.file}. Raise the limit on memory."
            ) from None
        raise _unreadable(folder / info.file, error) from None
    return (raw.clone() if offset % dtype.itemsize else raw).view(dtype).view(shape)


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
