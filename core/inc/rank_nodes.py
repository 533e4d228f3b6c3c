"""From one set of statistics, the nodes that each rank of any tensor- or expert-parallel server would record."""

from dataclasses import dataclass

from torch import Tensor

from kiln.core.calibration.statistics import Statistics
from kiln.core.choices import Target
from kiln.core.inc.nodes import FUSED_ATTENTION, Node, Nodes
from kiln.core.models.architecture import HEAD, Architecture, Experts, Layer, Linear
from kiln.core.models.rank_shares import VOCABULARY_PADDING

ATTENTION_CLASSES = {
    "matmul_qk": "Matmul",
    "softmax": "Softmax",  # listed, but never called beside fused attention, so it has no node
    "matmul_av": "Matmul",
    "batch2block_matmul": "B2BMatmul",
    "block2batch_matmul": "B2BMatmul",
    "k_cache": "VLLMKVCache",
    "v_cache": "VLLMKVCache",
    FUSED_ATTENTION: "ModuleFusedSDPA",
}
EXPERTS_CLASS = "VllmMixtureOfExpertsOp"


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


def model_modules(architecture: Architecture, expert_ranks: int = 1) -> dict[str, str]:
    """Name -> class of every module that INC could quantize on one rank, when `expert_ranks` share the experts."""
    modules: dict[str, str] = {}
    for layer in architecture.layers:
        modules |= {linear.node: linear.vllm_class for linear in layer.linears}
        for leaf, name in ATTENTION_CLASSES.items():
            own = dict(zip(("k_cache", "v_cache"), layer.cache_nodes, strict=True))
            modules[own.get(leaf, f"{layer.attention_node}.{leaf}")] = name
        if experts := layer.experts:
            modules[experts.node] = EXPERTS_CLASS
            for group in ("w13_list", "w2_list"):
                modules |= {f"{experts.node}.{group}.{j}": "MoeMatmul" for j in range(experts.count // expert_ranks)}
    # vLLM builds no head for some tied models. INC ignores a spare node, but fails on a missing one.
    return modules | {HEAD: "ParallelLMHead"}


def rank_nodes(
    architecture: Architecture, statistics: Statistics, target: Target, size: int = 1, expert_parallel: bool = False
) -> list[Nodes]:
    maxima = statistics.maxima
    carries_denominator = target == "gaudi2" or architecture.family.denominator_on_gaudi3
    ranks = []
    for rank in (_Rank(index, size) for index in range(size)):
        nodes: Nodes = {}
        for layer in architecture.layers:
            nodes |= {linear.node: _linear_node(linear, maxima, rank) for linear in layer.linears}
            nodes |= _attention_nodes(layer, maxima, rank, carries_denominator)
            if layer.experts:
                nodes |= _expert_nodes(layer.experts, maxima, rank, expert_parallel)
        nodes[HEAD] = _head_node(maxima, rank)
        ranks.append(nodes)
    return ranks


def _linear_node(linear: Linear, maxima: dict[str, Tensor], rank: _Rank) -> Node:
    inputs, weights = maxima[f"{linear.node}/input"], maxima[f"{linear.node}/weight"]
    if linear.kind == "row":
        partial = float(maxima[f"{linear.node}/partial.{rank.size}"][rank.index])
        return Node((rank.peak(inputs),), (partial, float(maxima[f"{linear.node}/partial.1"])), rank.peak(weights))
    parts = zip(weights.split([span.size for span in linear.spans]), linear.spans, strict=True)
    return Node((float(inputs.max()),), weight=max(rank.peak(rows, span.units) for rows, span in parts))


def _attention_nodes(layer: Layer, maxima: dict[str, Tensor], rank: _Rank, carries_denominator: bool) -> Nodes:
    prefix = layer.attention_node
    q, scaled_q, k, v = (rank.peak(maxima[f"{prefix}/{quantity}"]) for quantity in ("q", "scaled_q", "k", "v"))
    output = rank.peak(maxima[f"{layer.linear('self_attn.o_proj').node}/input"])
    denominator = rank.peak(maxima[f"{prefix}/denominator"]) if carries_denominator else 0.0
    keys, values, mixed = k, v, output
    if layer.latent:  # a mix of cache entries is no larger than they are
        keys = values = float(maxima[f"{prefix}/latent"])
        mixed = float(maxima[f"{prefix}.kv_b_proj/input"].max())
    to_blocks, from_blocks = max(scaled_q, denominator), max(mixed, denominator)
    return {
        f"{prefix}.matmul_qk": Node((scaled_q, keys)),
        f"{prefix}.matmul_av": Node((1.0, values)),
        f"{prefix}.batch2block_matmul": Node((1.0, to_blocks), (to_blocks,)),
        f"{prefix}.block2batch_matmul": Node((1.0, from_blocks), (from_blocks,)),
        layer.cache_nodes[0]: Node((keys,)),
        layer.cache_nodes[1]: Node((values,)),
        f"{prefix}.{FUSED_ATTENTION}": Node((q, k, v), (output, 1.0)),
    }


def _expert_nodes(experts: Experts, maxima: dict[str, Tensor], rank: _Rank, expert_parallel: bool) -> Nodes:
    def by_local_expert(quantity: str) -> list[float]:
        values = maxima[f"{experts.node}/{quantity}"]  # [experts, width]
        return (rank.share(values.amax(1)) if expert_parallel else rank.share(values).amax(1)).tolist()

    outputs = (float(maxima[f"{experts.node}/output"]), *by_local_expert("inner"))
    nodes = {experts.node: Node((float(maxima[f"{experts.node}/input"].max()),), outputs)}
    for quantity in ("w13", "w2"):
        for local, weight in enumerate(by_local_expert(quantity)):
            # The fused op never calls these modules, so a card records 0 as their input.
            nodes[f"{experts.node}.{quantity}_list.{local}"] = Node((0.0,), weight=weight)
    return nodes


def _head_node(maxima: dict[str, Tensor], rank: _Rank) -> Node:
    rows = maxima[f"{HEAD}/weight"]
    padded = rows.new_zeros(len(rows) + -len(rows) % VOCABULARY_PADDING)
    padded[: len(rows)] = rows
    return Node((float(maxima[f"{HEAD}/input"].max()),), weight=float(padded.tensor_split(rank.size)[rank.index].max()))
