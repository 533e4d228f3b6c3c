"""Round a checkpoint's layers apart, and hand them to the bundle's writer as it asks for them."""

from collections import ChainMap
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from kiln.core.bundle.compressed.weights import Overrides
from kiln.core.checkpoint.shard_writer import SHARD_BYTES
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.parts import Part, Spread
from kiln.core.quantization.groups import Group, fused_groups
from kiln.core.quantization.scales import Scales
from kiln.core.quantization.scheme import Scheme


class RoundedElsewhere(Mapping[str, Tensor]):
    """The `overrides` of `write_bundle`: those that tuning gave, and every other weight from a worker.

    The writer asks in the order of `fused_groups`, so only the part that it has reached is held here.
    """

    def __init__(
        self, checkpoint: Checkpoint, scheme: Scheme, scales: Scales, tuned: Overrides | None, spread: Spread
    ) -> None:
        self._tuned, self._spread = tuned or {}, spread
        groups = [group for group in fused_groups(checkpoint, scheme) if not self._is_tuned(group)]
        stored = ChainMap(self._tuned, scales.tensors)  # type: ignore[arg-type]  # it is only read
        self._parts: list[Part] = []
        self._places: dict[str, int] = {}
        for share in _cut_groups(checkpoint, groups):
            names = [name for group in share for name in group.sizes]
            chosen = save({name: stored[name].clone() for name in names if name in scales.tensors})
            work = partial(_round, checkpoint.folder, scheme, {group.name for group in share}, chosen)
            self._places |= {name: len(self._parts) for name in names if name not in self._tuned}
            self._parts.append(Part(share[0].name, work))
        self._results: Generator[bytes, None, None] | None = None
        self._place = -1
        self._held: dict[str, Tensor] = {}

    def _is_tuned(self, group: Group) -> bool:
        return all(f"{member}.{group.format.leaf}" in self._tuned for member in group.members)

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


def _round(checkpoint: Path, scheme: Scheme, matrices: set[str], chosen: bytes, scratch: Path) -> bytes:
    scales, groups = load(chosen), (one for one in fused_groups(Checkpoint(checkpoint), scheme) if one.name in matrices)
    return save({name: tensor for group in groups for name, tensor in group.rounded_to_nearest(scales).items()})
