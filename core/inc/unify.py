"""Intel's step 5: merge neighbouring ranks, to serve on fewer cards than were measured."""

from collections.abc import Sequence
from dataclasses import replace

from kiln.core.errors import InputError
from kiln.core.inc.nodes import (
    Node,
    Nodes,
    Scale,
    ScaleNode,
    ScaleNodes,
    expert_matrix,
    globally_numbered_ops,
    idle_experts,
    is_moe_op,
    local_experts,
)

# With fewer idle experts than this, different experts could be idle at the same places by chance.
_TELLING_IDLE_EXPERTS = 4


def unify(ranks: Sequence[Nodes], world_size: int, *, expert_parallel: bool) -> list[Nodes]:
    """Merge into `world_size` ranks. Under `expert_parallel` they hold different experts, not slices of the same."""
    return [
        merge_ranks([ranks[rank] for rank in group], expert_parallel=expert_parallel)
        for group in rank_groups(len(ranks), world_size)
    ]


def rank_groups(measured_size: int, world_size: int) -> list[range]:
    """The measured ranks that make up each rank of the smaller world."""
    if not 1 <= world_size <= measured_size or measured_size % world_size:
        raise InputError(f"Cannot unify {measured_size} ranks into {world_size}. Choose a divisor of {measured_size}.")
    size = measured_size // world_size
    return [range(first, first + size) for first in range(0, measured_size, size)]


def merge_ranks(group: Sequence[Nodes], *, expert_parallel: bool) -> Nodes:
    """Merge ranks by each number's maximum. Under expert parallelism, the experts are put in one row instead."""
    if expert_parallel:
        group = _with_consecutive_experts(group)
    versions: dict[str, list[Node]] = {}
    for nodes in group:
        for name, node in nodes.items():
            versions.setdefault(name, []).append(node)
    merged = {}
    for name, seen in versions.items():
        if expert_parallel and is_moe_op(name):
            per_expert = [maxabs for node in seen for maxabs in node.outputs[1:]]
            shared = _maximum(name, [replace(node, outputs=node.outputs[:1]) for node in seen])
            merged[name] = replace(shared, outputs=(*shared.outputs, *per_expert))
        else:
            merged[name] = _maximum(name, seen)
    return merged


def merge_scales(group: Sequence[ScaleNodes], *, expert_parallel: bool) -> ScaleNodes | None:
    """Merge per-tensor scales as measurements are. None for per-channel ones, whose order only the model knows."""
    try:
        ranks = [{name: _as_measured(name, node) for name, node in nodes.items()} for nodes in group]
    except _PerChannelError:
        return None
    merged = merge_ranks(ranks, expert_parallel=expert_parallel)
    return {
        name: ScaleNode(node.outputs, node.inputs)
        if is_moe_op(name)
        else ScaleNode(node.inputs, node.outputs, node.weight)
        for name, node in merged.items()
    }


def expert_layout(ranks: Sequence[Nodes]) -> tuple[bool, str] | None:
    """Whether these ranks are expert-parallel, and the evidence. None if the numbers do not tell."""
    if any(globally_numbered_ops(nodes) for nodes in ranks):
        return True, "they were expanded, which deals the experts out among the ranks"
    ops = [op for op in local_experts(ranks[0]) if all(op in nodes for nodes in ranks)]
    if len(ranks) < 2 or not ops:
        return None
    entries = [[nodes[op].outputs[1:] for op in ops] for nodes in ranks]
    if len({tuple(map(len, rank)) for rank in entries}) > 1:
        return True, "the ranks hold different numbers of experts"
    # Slices of one expert all see the same tokens.
    idle = [{expert for expert in idle_experts(nodes) if expert[0] in ops} for nodes in ranks]
    if any(experts != idle[0] for experts in idle):
        return True, "an expert that saw no token on one rank saw some on another"
    busy = sum(map(len, entries[0])) - len(idle[0])
    if min(len(idle[0]), busy) >= _TELLING_IDLE_EXPERTS:
        return False, f"the same {len(idle[0])} experts saw no token on every rank"
    if busy > 1 and all(rank == entries[0] for rank in entries):
        return False, "every rank has the same numbers for its experts"
    return None


def _with_consecutive_experts(group: Sequence[Nodes]) -> list[Nodes]:
    """Number each rank's expert matrices after those of the ranks before it."""
    ops = {op for nodes in group for op in local_experts(nodes)}
    first_index = dict.fromkeys(ops, 0)
    renumbered = []
    for nodes in group:
        experts = local_experts(nodes)
        if absent := ops - experts.keys():
            raise InputError(f"Some ranks lack {min(absent)}, so its experts cannot be numbered. Measure again.")
        already_global = globally_numbered_ops(nodes)
        renamed = {}
        for name, node in nodes.items():
            matrix = expert_matrix(name)
            if matrix and matrix.op not in ops:
                raise InputError(f"{name} comes without {matrix.op}, so it cannot be numbered. Measure again.")
            if matrix and matrix.op not in already_global:
                name = matrix.name_at(first_index[matrix.op] + matrix.index)
            renamed[name] = node
        renumbered.append(renamed)
        first_index = {op: index + experts[op] for op, index in first_index.items()}
    return renumbered


def _maximum(name: str, seen: Sequence[Node]) -> Node:
    if len({(len(node.inputs), len(node.outputs), node.weight is None) for node in seen}) > 1:
        raise InputError(f"The ranks disagree on the shape of {name}. Use the files of one measurement run.")
    return Node(
        tuple(map(max, zip(*(node.inputs for node in seen), strict=True))),
        tuple(map(max, zip(*(node.outputs for node in seen), strict=True))),
        max((node.weight for node in seen if node.weight is not None), default=None),
    )


class _PerChannelError(Exception):
    """A scale is a vector."""


def _as_measured(name: str, node: ScaleNode) -> Node:
    outputs = tuple(map(_single, node.outputs))
    if is_moe_op(name):  # a scale file lists the experts among the inputs
        return Node(outputs, node.inputs)
    return Node(node.inputs, outputs, None if node.weight is None else _single(node.weight))


def _single(scale: Scale | dict[int, Scale]) -> float:
    if isinstance(scale, dict) or (isinstance(scale, tuple) and len(scale) > 1):
        raise _PerChannelError
    return scale[0] if isinstance(scale, tuple) else scale
