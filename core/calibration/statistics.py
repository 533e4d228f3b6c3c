"""What measuring keeps: maxima by channel, head and expert, from which any card count's files follow."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.formats import check_format_version

FORMAT_VERSION = 1
_TABLES = ("maxima", "counts", "history")


@dataclass
class Statistics:
    """Keys are `<vLLM node>/<quantity>`; docs/calibration.md lists them."""

    maxima: dict[str, Tensor] = field(default_factory=dict)  # merge by maximum
    counts: dict[str, Tensor] = field(default_factory=dict)  # merge by sum
    history: dict[str, Tensor] = field(default_factory=dict)  # by layer: [batches, scales], the ranges so far
    samples_after_batch: list[int] = field(default_factory=list)
    tokens: int = 0
    device: str = "cpu"

    @property
    def samples(self) -> int:
        return self.samples_after_batch[-1] if self.samples_after_batch else 0

    def raise_to(self, key: str, values: Tensor) -> None:
        """A NaN sticks, so it cannot pass unseen."""
        values = values.float()
        known = self.maxima.get(key)
        self.maxima[key] = values if known is None else torch.maximum(known.to(values.device), values)

    def add(self, key: str, values: Tensor) -> None:
        self.counts[key] = values + self.counts.get(key, 0)

    def merge(self, other: "Statistics") -> None:
        for key, values in other.maxima.items():
            self.raise_to(key, values)
        for key, values in other.counts.items():
            self.add(key, values)

    def snapshot(self) -> "Statistics":
        """On the CPU. Tensors are replaced and never changed, so those that are there already need no copy."""
        maxima = {key: values.cpu() for key, values in self.maxima.items()}
        tables = maxima, dict(self.counts), dict(self.history)
        return Statistics(*tables, list(self.samples_after_batch), self.tokens, self.device)

    def save(self, path: Path, note: Any = None) -> None:
        tensors = {
            f"{table}:{key}": values.cpu().contiguous()
            for table in _TABLES
            for key, values in getattr(self, table).items()
        }
        header = {
            "format_version": FORMAT_VERSION,
            "samples_after_batch": self.samples_after_batch,
            "tokens": self.tokens,
            "device": self.device,
            "note": note,
        }
        save_tensors(tensors, path, {"kiln": json.dumps(header)})


def load_statistics(path: Path) -> tuple[Statistics, Any]:
    """The statistics, and the note that was saved with them."""
    with safe_open(path, framework="pt") as file:
        header = json.loads(file.metadata()["kiln"])
        check_format_version(header["format_version"], FORMAT_VERSION, path)
        statistics = Statistics(
            samples_after_batch=header["samples_after_batch"], tokens=header["tokens"], device=header["device"]
        )
        for name in file.keys():  # noqa: SIM118  (not a dict)
            table, _, key = name.partition(":")
            getattr(statistics, table)[key] = file.get_tensor(name).clone()
    return statistics, header["note"]
