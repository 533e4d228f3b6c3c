"""Which part of each tensor one vLLM worker holds, under tensor, pipeline and expert parallelism."""

import re
from dataclasses import dataclass

from kiln.core.checkpoint.depth import stage_depths
from kiln.core.checkpoint.int4_source import PACKED
from kiln.core.checkpoint.tensors import TensorInfo
from kiln.core.models.architecture import Architecture
from kiln.core.models.layers import Experts, Linear, Span

VOCABULARY_PADDING = 64  # vLLM pads the embedding and the head to a multiple of this before it splits the rows
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False


@dataclass(frozen=True)
class Share:
    """Half-open runs of positions along one axis."""

    axis: int
    runs: tuple[tuple[int, int], ...]

    @property
    def length(self) -> int:
        return sum(stop - start for start, stop in self.runs)


def rank_shares(
    architecture: Architecture, tensors: dict[str, TensorInfo], layout: Layout, stage: int, rank: int
) -> dict[str, Share | None]:
    """The tensors that this worker needs. None stands for all of a tensor."""
    depths = stage_depths(len(architecture.layers), layout.pp)
    own_layers = range(sum(depths[:stage]), sum(depths[: stage + 1]))
    is_last = stage == layout.pp - 1
    embedding, head = architecture.embedding, architecture.head
    ends = {embedding: stage == 0 or (is_last and architecture.tied), architecture.final_norm: is_last, head: is_last}

    shares: dict[str, Share] = {}
    for index in own_layers:
        layer = architecture.layers[index]
        for linear in layer.linears:
            shares |= _linear_shares(linear, tensors, layout.tp, rank)
        if layer.experts:
            shares |= _expert_shares(layer.experts, tensors, layout, rank)
    rows = architecture.config.vocab_size
    each = (rows + -rows % VOCABULARY_PADDING) // layout.tp
    for name in (embedding, head):
        shares[f"{name}.weight"] = Share(0, ((min(rank * each, rows), min((rank + 1) * each, rows)),))

    def is_needed(name: str) -> bool:
        if (match := _LAYER.match(name)) and int(match[1]) < len(architecture.layers):
            return int(match[1]) in own_layers and (name not in shares or bool(shares[name].runs))
        if architecture.is_draft(name):
            return is_last and rank == 0  # kept whole, and once
        return ends.get(name.rpartition(".")[0], True)  # what Kiln does not know goes to every worker

    return {name: shares.get(name) for name in tensors if is_needed(name)}


def _runs(spans: tuple[Span, ...], tp: int, rank: int) -> tuple[tuple[int, int], ...]:
    """This rank's part of each span. With fewer units than ranks, neighbours hold copies of one unit."""
    runs, offset = [], 0
    for span in spans:
        parts = min(tp, span.units)
        start = offset + rank * parts // tp * (span.size // parts)
        runs.append((start, start + span.size // parts))
        offset += span.size
    return tuple(runs)


def _by_rows(member: str, runs: tuple[tuple[int, int], ...], tensors: dict[str, TensorInfo]) -> dict[str, Share]:
    """The shares of a weight, and of whatever else has an entry for each of its rows."""
    rows = tensors[_values(member, tensors)].shape[:1]
    names = (_values(member, tensors), f"{member}.bias", f"{member}.weight_scale")
    return {name: Share(0, runs) for name in names if name in tensors and tensors[name].shape[:1] == rows}


def _by_columns(
    member: str, spans: tuple[Span, ...], tensors: dict[str, TensorInfo], tp: int, rank: int
) -> dict[str, Share]:
    """The shares of a weight. Packed, it has an entry for several columns, and a scale for each group of them."""
    runs, width, name = _runs(spans, tp, rank), sum(span.size for span in spans), _values(member, tensors)
    sizes = {one: tensors[one].shape[1] for one in (name, *[f"{member}.weight_scale"] * name.endswith(PACKED))}
    return {
        one: Share(1, tuple((start * size // width, stop * size // width) for start, stop in runs))
        for one, size in sizes.items()
    }


def _values(member: str, tensors: dict[str, TensorInfo]) -> str:
    return f"{member}.weight" + PACKED * (f"{member}.weight" not in tensors)


def _linear_shares(linear: Linear, tensors: dict[str, TensorInfo], tp: int, rank: int) -> dict[str, Share]:
    if linear.kind == "row":
        return _by_columns(linear.members[0], linear.spans, tensors, tp, rank)
    spans = [linear.spans] if len(linear.members) == 1 else [(span,) for span in linear.spans]
    shares: dict[str, Share] = {}
    for member, own in zip(linear.members, spans, strict=True):
        shares |= _by_rows(member, _runs(own, tp, rank), tensors)
    return shares


def _expert_shares(experts: Experts, tensors: dict[str, TensorInfo], layout: Layout, rank: int) -> dict[str, Share]:
    width = Span(experts.width, experts.width)
    local = _runs((Span(experts.count, experts.count),), layout.tp, rank)
    if experts.stacked and experts.stacked[0] in tensors:  # left in BF16, as the source stores them
        gate_up, down = experts.stacked
        if layout.expert_parallel:
            return {gate_up: Share(0, local), down: Share(0, local)}
        return {
            gate_up: Share(1, _runs((width, width), layout.tp, rank)),
            down: Share(2, _runs((width,), layout.tp, rank)),
        }

    shares: dict[str, Share] = {}
    for expert in range(experts.count):
        gate, up, down = experts.members(expert)
        if not layout.expert_parallel:
            runs = _runs((width,), layout.tp, rank)
            shares |= _by_rows(gate, runs, tensors) | _by_rows(up, runs, tensors)
            shares |= _by_columns(down, (width,), tensors, layout.tp, rank)
        elif expert not in range(*local[0]):
            # Its scales stay: a worker may take the largest over all experts.
            shares |= {_values(member, tensors): Share(0, ()) for member in (gate, up, down)}
    return shares
