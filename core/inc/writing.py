"""INC's files as bytes, by file name. Equal contents give equal bytes."""

import json
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from kiln.core.inc.file_names import FileName
from kiln.core.inc.nodes import Node, Nodes, Scale, ScaleNode, expert_matrix, local_experts
from kiln.core.inc.npz import npz_bytes
from kiln.core.inc.reading import NodeFile
from kiln.core.numerics.scale_rules import SCALE_FLOOR

Leaf = Callable[[Any], Any]


def measurement_files(name: FileName, data: NodeFile[Node], modules: Iterable[str]) -> dict[str, bytes]:
    """The JSON, the `.npz` and the module list, which gains any node that `modules` lacks."""

    def entries(leaf: Leaf) -> dict[str, Any]:
        return {module: _measured_entry(node, leaf) for module, node in data.nodes.items()}

    module_list = json.dumps(_on_this_rank([*modules, *data.nodes], data.nodes), indent=4) + "\n"
    return _pair(name, "DynamicRange", data, entries) | {name.module_list: module_list.encode()}


def scale_files(name: FileName, data: NodeFile[ScaleNode]) -> dict[str, bytes]:
    """The JSON and the `.npz`. A scale of 0, which INC writes under some methods and cannot invert, is floored."""

    def entries(leaf: Leaf) -> dict[str, Any]:
        return {module: _scale_entry(node, lambda scale: leaf(_not_zero(scale))) for module, node in data.nodes.items()}

    return _pair(name, "Scale", data, entries)


def _on_this_rank(modules: list[str], nodes: Nodes) -> list[str]:
    """The modules without repeats, and without the other ranks' experts that `expand` leaves among the nodes."""
    experts = local_experts(nodes)
    matrices = {module: expert_matrix(module) for module in modules}
    return [
        module
        for module, matrix in matrices.items()
        if matrix is None or matrix.op not in experts or matrix.index < experts[matrix.op]
    ]


def _pair(name: FileName, mode: str, data: NodeFile[Any], entries: Callable[[Leaf], Any]) -> dict[str, bytes]:
    header = {"NumSamples": data.samples} if data.samples else {}
    document = {**header, "GlobalRank": None, "LocalRank": data.local_rank, "Mode": mode}
    text = json.dumps(document | {"Nodes": entries(lambda value: value)}, allow_nan=False) + "\n"
    return {name.json: text.encode(), name.npz: npz_bytes(document | {"Nodes": entries(_array)})}


def _array(value: Any) -> np.ndarray:
    """An array of float32, as INC writes it, unless that would differ from the JSON. INC loads both."""
    exact = np.array(value, dtype=np.float64)
    narrow = exact.astype(np.float32)
    return narrow if narrow.tolist() == exact.tolist() else exact


def _not_zero(scale: Scale) -> Scale:
    return tuple(value or SCALE_FLOOR for value in scale) if isinstance(scale, tuple) else scale or SCALE_FLOOR


def _measured_entry(node: Node, leaf: Leaf) -> dict[str, Any]:
    entry: dict[str, Any] = {"inputs": [leaf([[value]]) for value in node.inputs]}
    if node.outputs:  # INC fails on an empty list
        entry["outputs"] = [leaf([[value]]) for value in node.outputs]
    if node.weight is not None:
        entry["params"] = {"weight": leaf([[node.weight]])}
    return entry


def _scale_entry(node: ScaleNode, leaf: Leaf) -> dict[str, Any]:
    entry: dict[str, Any] = {"inputs": [leaf(scale) for scale in node.inputs]}
    if node.outputs:
        entry["outputs"] = [leaf(scale) for scale in node.outputs]
    if isinstance(node.weight, dict):
        entry["params"] = {"weight": {axis: leaf(scales) for axis, scales in node.weight.items()}}
    else:
        entry["params"] = {} if node.weight is None else {"weight": leaf(node.weight)}
    return entry
