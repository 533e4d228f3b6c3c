"""Fill in experts that saw no token. INC would give them the least scale, which clips once they are used."""

from collections import defaultdict
from dataclasses import replace
from typing import TypeVar

from kiln.core.inc.file_names import FileName
from kiln.core.inc.nodes import Node, ScaleNode, fill_idle_experts, idle_experts, is_moe_op
from kiln.core.inc.reading import NodeFile

Measurements = dict[FileName, NodeFile[Node]]
ScaleFiles = dict[FileName, NodeFile[ScaleNode]]
Entry = TypeVar("Entry")


def fill_measurements(files: Measurements) -> Measurements:
    filled = dict(files)
    for world in _worlds(files):
        ranks = fill_idle_experts([data.nodes for data in world.values()])
        filled |= {name: replace(files[name], nodes=nodes) for name, nodes in zip(world, ranks, strict=True)}
    return filled


def fill_scales(files: ScaleFiles, unfilled: Measurements) -> ScaleFiles:
    """Give idle experts the largest scale in their layer, since INC prefers a scale file to the measurements."""
    filled = {}
    for world in _worlds(files):
        largest: dict[str, float] = defaultdict(float)
        for data in world.values():
            for op in filter(is_moe_op, data.nodes):
                largest[op] = max([largest[op], *data.nodes[op].inputs[1:]])
        for name, data in world.items():
            measured, nodes = unfilled.get(replace(name, method="")), dict(data.nodes)
            idle = idle_experts(measured.nodes) if measured else set()
            for op in filter(is_moe_op, data.nodes):
                inputs = (largest[op] if (op, at) in idle else scale for at, scale in enumerate(nodes[op].inputs, -1))
                nodes[op] = replace(nodes[op], inputs=tuple(inputs))
            filled[name] = replace(data, nodes=nodes)
    return filled


def _worlds(files: dict[FileName, Entry]) -> list[dict[FileName, Entry]]:
    """Group the files that differ only in their rank."""
    worlds: dict[FileName, dict[FileName, Entry]] = defaultdict(dict)
    for name, data in files.items():
        worlds[replace(name, rank=0)][name] = data
    return list(worlds.values())
