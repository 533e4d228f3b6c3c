"""A mixed scheme's tuned tensors, taken from the tunings of each format."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from kiln.core.models.architecture import Architecture
from kiln.core.quantization.tuning.overrides import Overrides


class Composed(Mapping[str, Tensor]):
    def __init__(self, parts: list[tuple[Overrides, frozenset[str]]], architecture: Architecture) -> None:
        """Each tuning gives the tensors of those modules. Modules that were tuned together must come together."""
        self._sources: dict[str, Overrides] = {}
        for tuned, modules in parts:
            linears = [one for layer in architecture.layers for one in layer.linears if one.name in modules]
            members = {member for linear in linears for member in linear.members}
            for experts in (one for one in architecture.experts if one.name in modules):
                members.update(member for expert in range(experts.count) for member in experts.members(expert))
            names = [name for name in tuned if name.rpartition(".")[0] in members]
            self._sources |= dict.fromkeys([*names, *filter(None, map(tuned.norms.get, modules))], tuned)

    def __getitem__(self, name: str) -> Tensor:
        return self._sources[name][name]

    def __contains__(self, name: object) -> bool:
        return name in self._sources

    def __iter__(self) -> Iterator[str]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)
