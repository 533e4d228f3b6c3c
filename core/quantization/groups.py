"""The matrices that are quantized, fused as vLLM fuses them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Experts
from kiln.core.quantization.formats.format import WeightFormat
from kiln.core.quantization.scheme import Scheme


@dataclass(frozen=True)
class Group:
    """Weights that vLLM fuses into one matrix, and that therefore share their scales."""

    name: str
    members: tuple[str, ...]
    rows: tuple[int, ...]  # of each member
    columns: int
    read: Callable[[], Tensor]  # the fused weight
    format: WeightFormat

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each of its tensors in a bundle."""
        return {
            f"{member}.{leaf}": size
            for member, rows in zip(self.members, self.rows, strict=True)
            for leaf, size in self.format.sizes(rows, self.columns).items()
        }

    def tensors(self, encoded: Tensor, scale: Tensor, input_scale: float | None) -> dict[str, Tensor]:
        """The fused matrix as a bundle holds it, member by member."""
        rows, found = list(self.rows), dict[str, Tensor]()
        scales = scale.split(rows) if scale.ndim == 2 else [scale] * len(rows)
        for member, values, own in zip(self.members, encoded.split(rows), scales, strict=True):
            leaves = self.format.beside(own, input_scale, (len(values), self.columns))
            leaves[self.format.leaf] = values.clone() if len(rows) > 1 else values
            found |= {f"{member}.{leaf}": tensor for leaf, tensor in leaves.items()}
        return found

    def rounded_to_nearest(self, chosen: Mapping[str, Tensor]) -> dict[str, Tensor]:
        scale, input_scale = self.format.scales(self.members, weight := self.read(), chosen)
        return self.tensors(self.format.encode_nearest(weight, scale), scale, input_scale)


def fused_groups(checkpoint: Checkpoint, scheme: Scheme) -> list[Group]:
    groups: list[Group] = []
    for linear in scheme.linears(checkpoint.architecture):
        rows = tuple(checkpoint.tensors.describe(f"{member}.weight").shape[0] for member in linear.members)
        read = partial(checkpoint.fused_weight, linear)
        groups.append(Group(linear.name, linear.members, rows, linear.shape[1], read, scheme.format_of(linear.name)))
    for experts in scheme.experts(checkpoint.architecture):
        groups += _expert_groups(checkpoint, experts, scheme.format_of(experts.name))
    return groups


def _expert_groups(checkpoint: Checkpoint, experts: Experts, form: WeightFormat) -> Iterator[Group]:
    hidden, width = experts.hidden, experts.width
    for expert in range(experts.count):
        (gate_up, down), members = experts.matrices(expert), experts.members(expert)
        yield Group(
            gate_up, members[:-1], experts.first_rows, hidden, partial(checkpoint.expert_gate_up, experts, expert), form
        )
        yield Group(down, members[-1:], (hidden,), width, partial(checkpoint.expert_down, experts, expert), form)
