"""The report of what became of an FP8 source's weights: how many changed in each matrix, by how much, and which."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.files import write_json

FORMAT_VERSION = 1
FOLDER = "conversion"
REPORT_FILE = f"{FOLDER}/report.json"


@dataclass
class Difference:
    """The changes in one matrix, gathered a part at a time."""

    columns: int
    values: int = 0
    energy: float = 0.0
    _positions: list[Tensor] = field(default_factory=list)
    _pairs: list[Tensor] = field(default_factory=list)

    def add(self, before: Tensor, after: Tensor, first_row: int = 0, first_column: int = 0) -> None:
        """Compare two parts: float32 [rows, columns], with their scales applied."""
        rows, columns = (before != after).nonzero().unbind(1)
        self.values += before.numel()
        self.energy += float(torch.linalg.vector_norm(before, dim=1).double().square().sum())
        self._positions.append((first_row + rows) * self.columns + first_column + columns)
        self._pairs.append(torch.stack([before[rows, columns], after[rows, columns]], dim=1))

    def listed(self) -> tuple[Tensor, Tensor]:
        """Each change's place in the flattened matrix, int64 [n], and its value before and after, float32 [n, 2]."""
        positions, order = torch.cat(self._positions).sort()
        return positions, torch.cat(self._pairs)[order]


class ConversionReport:
    def __init__(self, bundle: Path) -> None:
        self._bundle = bundle
        self._matrices: dict[str, dict[str, Any]] = {}
        (bundle / FOLDER).mkdir(exist_ok=True)

    def add(self, group: str, differences: dict[str, Difference]) -> None:
        """Record the changes of a `group`, such as a layer, in one file."""
        lists: dict[str, Tensor] = {}
        for name, difference in differences.items():
            positions, pairs = difference.listed()
            errors = (pairs[:, 1] - pairs[:, 0]).double()
            self._matrices[name] = {
                "values": difference.values,
                "changed": len(positions),
                "became_zero": int((pairs[:, 1] == 0).sum()),
                "largest_error": float(errors.abs().max()) if len(errors) else 0.0,
                "relative_error": math.sqrt(float(errors.square().sum()) / (difference.energy or 1)),
            }
            if len(positions):
                lists |= {f"{name}:positions": positions, f"{name}:values": pairs}
        if lists:
            save_tensors(lists, self._bundle / FOLDER / f"{group}.safetensors", {"format": "pt"})

    def write(self, rule: str, **findings: Any) -> None:
        totals = {
            key: sum(matrix[key] for matrix in self._matrices.values()) for key in ("values", "changed", "became_zero")
        }
        report = {"format_version": FORMAT_VERSION, "rule": rule, **totals, **findings}
        write_json(self._bundle / REPORT_FILE, report | {"matrices": dict(sorted(self._matrices.items()))})
