"""The matrices that become FP8, fused as vLLM fuses them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from kiln.core.inc.nodes import Nodes
from kiln.core.models.architecture import Experts
from kiln.core.models.checkpoint import Checkpoint
from kiln.core.quantization.scheme import Scheme


@dataclass(frozen=True)
class Group:
    """Weights that vLLM fuses into one matrix, and that therefore share their scales."""

    node: str
    members: tuple[str, ...]
    rows: tuple[int, ...]  # of each member
    columns: int
    read: Callable[[], Tensor]  # the fused weight
    input_maxabs: Callable[[Nodes], float]


def fused_groups(checkpoint: Checkpoint, scheme: Scheme) -> list[Group]:
    groups: list[Group] = []
    for linear in scheme.linears(checkpoint.architecture):
        rows = tuple(checkpoint.tensors.describe(f"{member}.weight").shape[0] for member in linear.members)
        read = partial(checkpoint.fused_weight, linear)
        groups.append(Group(linear.node, linear.members, rows, linear.shape[1], read, partial(_input, linear.node)))
    for experts in scheme.experts(checkpoint.architecture):
        groups += _expert_groups(checkpoint, experts)
    return groups


def _expert_groups(checkpoint: Checkpoint, experts: Experts) -> Iterator[Group]:
    for expert in range(experts.count):
        gate, up, down = experts.members(expert)
        yield Group(
            f"{experts.node}.w13_list.{expert}",
            (gate, up),
            (experts.width, experts.width),
            checkpoint.architecture.hidden,
            partial(checkpoint.expert_gate_up, experts, expert),
            partial(_input, experts.node),
        )
        yield Group(
            f"{experts.node}.w2_list.{expert}",
            (down,),
            (checkpoint.architecture.hidden,),
            experts.width,
            partial(checkpoint.expert_down, experts, expert),
            partial(_expert_inner, experts.node, expert),
        )


def _input(node: str, nodes: Nodes) -> float:
    return nodes[node].inputs[0]


def _expert_inner(node: str, expert: int, nodes: Nodes) -> float:
    return nodes[node].outputs[1 + expert]
