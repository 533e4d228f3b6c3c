"""Export statistics as the nodes that each rank of any tensor- or expert-parallel server would record."""

from dataclasses import dataclass

from torch import Tensor

from kiln.core.calibration.statistics import Statistics
from kiln.core.choices import Target
from kiln.core.inc.family_defaults import family_defaults
from kiln.core.inc.module_names import EXPERT_LISTS, attention_node, cache_nodes, experts_node, linear_node
from kiln.core.inc.nodes import FUSED_ATTENTION, Node, Nodes
from kiln.core.models.architecture import HEAD, Architecture
from kiln.core.models.layers import Experts, Layer, Linear
from kiln.core.models.rank_shares import VOCABULARY_PADDING


@dataclass(frozen=True)
class _Rank:
    index: int
    size: int

    def share(self, values: Tensor, units: int | None = None) -> Tensor:
        """This rank's part of the last axis. With fewer units than ranks, neighbours hold copies of one unit."""
        parts = min(self.size, units or values.shape[-1])
        return values.chunk(parts, -1)[self.index * parts // self.size]

    def peak(self, values: Tensor, units: int | None = None) -> float:
        return float(self.share(values, units).max())


def rank_nodes(
    architecture: Architecture, statistics: Statistics, target: Target, size: int = 1, expert_parallel: bool = False
) -> list[Nodes]:
    maxima = statistics.maxima
    carries_denominator = target == "gaudi2" or family_defaults(architecture).denominator_on_gaudi3
    ranks = []
    for rank in (_Rank(index, size) for index in range(size)):
        nodes: Nodes = {}
        for layer in architecture.layers:
            nodes |= {linear_node(layer, linear): _linear_node(linear, maxima, rank) for linear in layer.linears}
            if layer.attention:
                nodes |= _attention_nodes(layer, maxima, rank, carries_denominator)
            if layer.experts:
                nodes |= _expert_nodes(layer.experts, maxima, rank, expert_parallel)
        nodes[HEAD] = _head_node(maxima, rank)
        ranks.append(nodes)
    return ranks


def _linear_node(linear: Linear, maxima: dict[str, Tensor], rank: _Rank) -> Node:
    inputs, weights = maxima[f"{linear.name}/input"], maxima[f"{linear.name}/weight"]
    if linear.kind == "row":
        partial = float(maxima[f"{linear.name}/partial.{rank.size}"][rank.index])
        return Node((rank.peak(inputs),), (partial, float(maxima[f"{linear.name}/partial.1"])), rank.peak(weights))
    parts = zip(weights.split([span.size for span in linear.spans]), linear.spans, strict=True)
    return Node((float(inputs.max()),), weight=max(rank.peak(rows, span.units) for rows, span in parts))


def _attention_nodes(layer: Layer, maxima: dict[str, Tensor], rank: _Rank, carries_denominator: bool) -> Nodes:
    prefix, name = attention_node(layer), layer.attention
    q, scaled_q, k, v = (rank.peak(maxima[f"{name}/{quantity}"]) for quantity in ("q", "scaled_q", "k", "v"))
    output = rank.peak(maxima[f"{layer.attention_linears[-1].name}/input"])
    denominator = rank.peak(maxima[f"{name}/denominator"]) if carries_denominator else 0.0
    keys, values, mixed = k, v, output
    if layer.latent:  # a mix of cache entries is no larger than they are
        keys = values = float(maxima[f"{name}/latent"])
        mixed = float(maxima[f"{name}.kv_b_proj/input"].max())
    to_blocks, from_blocks = max(scaled_q, denominator), max(mixed, denominator)
    return {
        f"{prefix}.matmul_qk": Node((scaled_q, keys)),
        f"{prefix}.matmul_av": Node((1.0, values)),
        f"{prefix}.batch2block_matmul": Node((1.0, to_blocks), (to_blocks,)),
        f"{prefix}.block2batch_matmul": Node((1.0, from_blocks), (from_blocks,)),
        cache_nodes(layer)[0]: Node((keys,)),
        cache_nodes(layer)[1]: Node((values,)),
        f"{prefix}.{FUSED_ATTENTION}": Node((q, k, v), (output, 1.0)),
    }


def _expert_nodes(experts: Experts, maxima: dict[str, Tensor], rank: _Rank, expert_parallel: bool) -> Nodes:
    def by_local_expert(quantity: str) -> list[float]:
        values = maxima[f"{experts.name}/{quantity}"]  # [experts, width]
        return (rank.share(values.amax(1)) if expert_parallel else rank.share(values).amax(1)).tolist()

    outputs = (float(maxima[f"{experts.name}/output"]), *by_local_expert("inner"))
    op = experts_node(experts)
    nodes = {op: Node((float(maxima[f"{experts.name}/input"].max()),), outputs)}
    for group, quantity in zip(EXPERT_LISTS, ("gate_up", "down"), strict=True):
        for local, weight in enumerate(by_local_expert(quantity)):
            # The fused op never calls these modules, so a card records 0 as their input.
            nodes[f"{op}.{group}.{local}"] = Node((0.0,), weight=weight)
    return nodes


def _head_node(maxima: dict[str, Tensor], rank: _Rank) -> Node:
    rows = maxima[f"{HEAD}/weight"]
    padded = rows.new_zeros(len(rows) + -len(rows) % VOCABULARY_PADDING)
    padded[: len(rows)] = rows
    return Node((float(maxima[f"{HEAD}/input"].max()),), weight=float(padded.tensor_split(rank.size)[rank.index].max()))
