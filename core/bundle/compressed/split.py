"""Round a checkpoint's layers to FP8 apart, and hand them to the bundle's writer as it asks for them."""

from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from kiln.core.bundle.compressed.weights import Overrides, convert_group
from kiln.core.checkpoint.shard_writer import SHARD_BYTES
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.parts import Part, Spread
from kiln.core.quantization.groups import Group, fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme


class RoundedElsewhere(Mapping[str, Tensor]):
    """The `overrides` of `write_bundle`: those that tuning gave, and every other FP8 weight from a worker.

    The writer asks in the order of `fused_groups`, so only the part that it has reached is held here.
    """

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme, scales: Scales, tuned: Overrides | None, spread: Spread
    ) -> None:
        self._tuned, self._spread = tuned or {}, spread
        stored = ChainMap(self._tuned, scales.tensors)  # type: ignore[arg-type]  # it is only read
        groups = [group for group in fused_groups(checkpoint, scheme) if self._untuned(group)]
        self._parts: list[Part] = []
        self._places: dict[str, int] = {}
        for share in _cut_groups(checkpoint, groups):
            names = [f"{member}.weight_scale" for group in share for member in group.members]
            weight_scales = save({name: stored[name].clone() for name in names})
            work = partial(_round, checkpoint.folder, scheme, {group.name for group in share}, weight_scales)
            self._places |= {name: len(self._parts) for group in share for name in self._untuned(group)}
            self._parts.append(Part(share[0].name, work))
        self._results: Generator[bytes, None, None] | None = None
        self._place = -1
        self._held: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._places:
            return self._tuned[name]
        if (place := self._places[name]) != self._place:
            if self._results is None or place != self._place + 1:  # a writer that resumes skips its finished shards
                self.close()
                self._results = self._spread(self._parts[place:])
            self._held, self._place = load(next(self._results)), place
        return self._held[name]

    def __contains__(self, name: object) -> bool:
        return name in self._places or name in self._tuned

    def __iter__(self) -> Iterator[str]:
        return iter([*self._places, *self._tuned])

    def __len__(self) -> int:
        return len(self._places) + len(self._tuned)

    def close(self) -> None:
        if self._results is not None:
            self._results.close()

    def _untuned(self, group: Group) -> list[str]:
        return [name for member in group.members if (name := f"{member}.weight") not in self._tuned]


def _cut_groups(checkpoint: Checkpoint, groups: list[Group]) -> Iterator[list[Group]]:
    """Cut the groups by layer, and a layer larger than a shard further: one with many experts can have gigabytes."""
    prefixes = [f"{layer.name}." for layer in checkpoint.architecture.layers]
    for _, in_layer in groupby(groups, lambda group: next(filter(group.members[0].startswith, prefixes), None)):
        share: list[Group] = []
        for group in in_layer:
            if share and sum(sum(member.rows) * member.columns for member in [*share, group]) > SHARD_BYTES:
                yield share
                share = []
            share.append(group)
        yield share


def _round(checkpoint: Path, scheme: Scheme, matrices: set[str], weight_scales: bytes, scratch: Path) -> bytes:
    scales = load(weight_scales)
    weights: dict[str, Tensor] = {}
    for group in fused_groups(Checkpoint(checkpoint), scheme):
        if group.name in matrices:
            names = [f"{member}.{leaf}" for member in group.members for leaf in ("weight_scale", "weight")]
            weights |= convert_group(group, names, scales, scheme.device.fp8_max)
    return save({name: tensor.contiguous() for name, tensor in weights.items() if name not in scales})
