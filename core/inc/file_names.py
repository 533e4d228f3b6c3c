"""The names of INC's data files: `<prefix>_hooks_maxabs[_<METHOD>]_<rank>_<world size>`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kiln.core.errors import InputError
from kiln.core.numerics.scale_methods import SCALE_METHODS

PREFIX = "inc_output"
MAX_WORLD_SIZE = 1024

_METHODS = "|".join(name.upper() for name in SCALE_METHODS)
_DATA_FILE = re.compile(rf"([^.].*)_hooks_maxabs(?:_({_METHODS}))?(?:_(0|[1-9][0-9]*)_([1-9][0-9]*))?\.(?:json|npz)")


@dataclass(frozen=True, order=True)
class FileName:
    """The name of a JSON file and of the `.npz` beside it."""

    prefix: str
    world_size: int
    rank: int
    method: str = ""  # upper case for a scale file, empty for measurements
    ranked: bool = True  # outside torch.distributed, INC leaves rank and world size out

    @property
    def stem(self) -> str:
        method = f"_{self.method}" if self.method else ""
        rank = f"_{self.rank}_{self.world_size}" if self.ranked else ""
        return f"{self.prefix}_hooks_maxabs{method}{rank}"

    @property
    def json(self) -> str:
        return f"{self.stem}.json"

    @property
    def npz(self) -> str:
        return f"{self.stem}.npz"

    @property
    def module_list(self) -> str:
        return f"{self.stem}_mod_list.json"


def data_files(folder: Path) -> list[FileName]:
    """The measurement and scale files directly in `folder`."""
    try:
        matches = [match for path in folder.iterdir() if (match := _DATA_FILE.fullmatch(path.name))]
    except OSError as error:
        raise InputError(
            f"Cannot list {folder}: {error.strerror}. Give the folder that holds the measurement files."
        ) from None
    names = set()
    for match in matches:
        prefix, method, rank, world_size = match.groups()
        name = FileName(prefix, int(world_size or 1), int(rank or 0), method or "", ranked=rank is not None)
        if not name.rank < name.world_size <= MAX_WORLD_SIZE:
            raise InputError(
                f"{folder / match[0]} claims rank {rank} of {world_size}. Ranks count from 0, "
                f"in a world of at most {MAX_WORLD_SIZE}. Rename or remove the file."
            )
        names.add(name)
    return sorted(names)


def describe_ranks(ranks: Iterable[int]) -> str:
    """List ranks for a message, as in "rank 3" or "ranks 0, 2-7"."""
    ordered = sorted(ranks)
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    listed = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"
