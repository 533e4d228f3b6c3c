"""What INC records for each module, and what a module's name says about it. Names are vLLM's."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Node:
    """The largest magnitudes seen at one module."""

    inputs: tuple[float, ...]
    outputs: tuple[float, ...] = ()
    weight: float | None = None


Nodes = dict[str, Node]

Scale = float | tuple[float, ...]  # per tensor, or per channel


@dataclass(frozen=True)
class ScaleNode:
    """One module's entry in a scale file."""

    inputs: tuple[float, ...]
    outputs: tuple[Scale, ...] = ()
    weight: Scale | dict[int, Scale] | None = None  # per channel: 0 -> output rows, 1 -> input columns


ScaleNodes = dict[str, ScaleNode]

MATMULS = ("matmul_qk", "matmul_av")
BLOCK_MATMULS = ("batch2block_matmul", "block2batch_matmul")
CACHES = ("k_cache", "v_cache", "latent_cache_k")
FUSED_ATTENTION = "fused_scaled_dot_product_attention"

_EXPERT_MATRIX = re.compile(r"(.+)\.(w13_list|w2_list)\.([0-9]{1,6})")


@dataclass(frozen=True)
class ExpertMatrix:
    op: str  # the name of the fused op that owns it
    group: str  # w13_list (gate and up) or w2_list (down)
    index: int

    def name_at(self, index: int) -> str:
        return f"{self.op}.{self.group}.{index}"


def leaf_name(name: str) -> str:
    return name.rpartition(".")[2]


def is_moe_op(name: str) -> bool:
    """Whether this is the fused op over a layer's experts, and not its router or a block with "moe" in its name."""
    return leaf_name(name) in ("moe_op", "MoeOp")


def expert_matrix(name: str) -> ExpertMatrix | None:
    match = _EXPERT_MATRIX.fullmatch(name)
    return ExpertMatrix(match[1], match[2], int(match[3])) if match else None


def local_experts(nodes: Mapping[str, Node]) -> dict[str, int]:
    """How many experts this rank holds, by fused op. An op's outputs are its result, then one for each expert."""
    return {name: len(node.outputs[1:]) for name, node in nodes.items() if is_moe_op(name)}


def idle_experts(nodes: Mapping[str, Node]) -> set[tuple[str, int]]:
    """The fused op and local index of each expert that received no token."""
    return {
        (op, index) for op in local_experts(nodes) for index, maxabs in enumerate(nodes[op].outputs[1:]) if maxabs == 0
    }


def fill_idle_experts(ranks: list[Nodes]) -> list[Nodes]:
    """Give an expert that saw no token the largest range of any expert in its layer, on any rank.

    FP8 is a floating format: a range that is too wide costs little, and one that is too narrow clips.
    """
    widest: dict[str, float] = {}
    for nodes in ranks:
        for name in filter(is_moe_op, nodes):
            widest[name] = max([widest.get(name, 0.0), *nodes[name].outputs[1:]])

    def filled(name: str, node: Node) -> Node:
        return replace(node, outputs=(*node.outputs[:1], *(value or widest[name] for value in node.outputs[1:])))

    return [{name: filled(name, node) if name in widest else node for name, node in nodes.items()} for nodes in ranks]


def globally_numbered_ops(nodes: Mapping[str, Node]) -> set[str]:
    """Ops that list the matrices of all experts though the rank holds only some, as `expand` leaves them."""
    experts = local_experts(nodes)
    matrices = filter(None, map(expert_matrix, nodes))
    return {matrix.op for matrix in matrices if matrix.op in experts and matrix.index >= experts[matrix.op]}
