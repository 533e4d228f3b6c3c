"""The matrices that become FP8, fused as vLLM fuses them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kiln.core.models.checkpoint import Checkpoint
from kiln.core.models.layers import Experts
from kiln.core.quantization.scheme import Scheme


@dataclass(frozen=True)
class Group:
    """Weights that vLLM fuses into one matrix, and that therefore share their scales."""

    name: str
    members: tuple[str, ...]
    rows: tuple[int, ...]  # of each member
    columns: int
    read: Callable[[], Tensor]  # the fused weight


def fused_groups(checkpoint: Checkpoint, scheme: Scheme) -> list[Group]:
    groups: list[Group] = []
    for linear in scheme.linears(checkpoint.architecture):
        rows = tuple(checkpoint.tensors.describe(f"{member}.weight").shape[0] for member in linear.members)
        read = partial(checkpoint.fused_weight, linear)
        groups.append(Group(linear.name, linear.members, rows, linear.shape[1], read))
    for experts in scheme.experts(checkpoint.architecture):
        groups += _expert_groups(checkpoint, experts)
    return groups


def _expert_groups(checkpoint: Checkpoint, experts: Experts) -> Iterator[Group]:
    hidden, width = experts.hidden, experts.width
    for expert in range(experts.count):
        (gate_up, down), members = experts.matrices(expert), experts.members(expert)
        yield Group(
            gate_up, members[:-1], experts.first_rows, hidden, partial(checkpoint.expert_gate_up, experts, expert)
        )
        yield Group(down, members[-1:], (hidden,), width, partial(checkpoint.expert_down, experts, expert))
