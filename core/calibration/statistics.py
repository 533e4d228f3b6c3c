"""What measuring keeps: maxima by channel, head and expert, from which any card count's files follow."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from kiln.core.checkpoint.shard_writer import save_tensors
from kiln.core.disk.formats import check_format_version

FORMAT_VERSION = 2
_TABLES = ("maxima", "counts", "history")
_VERSION_1_QUANTITIES = {"w13": "gate_up", "w2": "down"}


@dataclass
class Statistics:
    """What was measured so far. Keys are `<module>/<quantity>`; docs/calibration.md lists them."""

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
        """Raise the maxima under `key` to `values`. A NaN sticks, so it cannot pass unseen."""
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
        """A copy on the CPU. Tensors are replaced and never changed, so those that are there already are shared."""
        maxima = {key: values.cpu() for key, values in self.maxima.items()}
        tables = maxima, dict(self.counts), dict(self.history)
        return Statistics(*tables, list(self.samples_after_batch), self.tokens, self.device)

    def tensors(self) -> dict[str, Tensor]:
        """Every table's entries, under the names that files give them."""
        return {f"{table}:{key}": values for table in _TABLES for key, values in getattr(self, table).items()}

    def put(self, name: str, values: Tensor) -> None:
        table, _, key = name.partition(":")
        getattr(self, table)[key] = values

    def save(self, path: Path) -> None:
        tensors = {name: values.cpu().contiguous() for name, values in self.tensors().items()}
        header = {
            "format_version": FORMAT_VERSION,
            "samples_after_batch": self.samples_after_batch,
            "tokens": self.tokens,
            "device": self.device,
        }
        save_tensors(tensors, path, {"kiln": json.dumps(header)})


def load_statistics(path: Path, version_1_names: Mapping[str, str] = {}) -> Statistics:
    """Read what `save` wrote. Version 1 named modules as vLLM does, and `version_1_names` gives Kiln's for those."""
    with safe_open(path, framework="pt") as file:
        header = json.loads(file.metadata()["kiln"])
        check_format_version(header["format_version"], FORMAT_VERSION, path)
        statistics = Statistics(
            samples_after_batch=header["samples_after_batch"], tokens=header["tokens"], device=header["device"]
        )
        for name in file.keys():  # noqa: SIM118  (not a dict)
            table, _, key = name.partition(":")
            if header["format_version"] == 1 and "/" in key:
                module, quantity = key.split("/")
                key = f"{version_1_names.get(module, module)}/{_VERSION_1_QUANTITIES.get(quantity, quantity)}"
            statistics.put(f"{table}:{key}", file.get_tensor(name).clone())
    return statistics
