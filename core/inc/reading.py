"""Read and check INC's measurement files, scale files and module lists."""

import math
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from kiln.core.disk.text import read_text
from kiln.core.errors import InputError
from kiln.core.inc.file_names import FileName
from kiln.core.inc.nodes import BLOCK_MATMULS, MATMULS, Node, Scale, ScaleNode, is_moe_op, leaf_name
from kiln.core.inc.npz import PickledArray, read_npz
from kiln.core.inc.strict_json import parse_json
from kiln.core.numerics.bfloat16 import BF16_MAX

# DeepSeek-R1's measurements on one rank are about 15 MiB as INC indents them.
MAX_FILE_BYTES = 256 << 20
MAX_NODE_ENTRIES = 4_097  # a fused op's own output, and one for each expert

AnyNode = TypeVar("AnyNode", Node, ScaleNode)


@dataclass(frozen=True)
class NodeFile(Generic[AnyNode]):
    """The contents of a measurement or scale file."""

    nodes: dict[str, AnyNode]
    local_rank: int | None
    samples: int | None = None  # forward passes


def read_measurements(folder: Path, name: FileName) -> NodeFile[Node]:
    return _read(folder, name, "DynamicRange", _measured_node)


def read_scales(folder: Path, name: FileName) -> NodeFile[ScaleNode]:
    return _read(folder, name, "Scale", _scale_node)


def read_module_list(folder: Path, name: FileName) -> list[str]:
    """The modules that were selected. Empty if there is no list: Intel's steps 3, 5 and 6 leave it out."""
    path = folder / name.module_list
    modules = read_json(path) if path.exists() else []
    if not isinstance(modules, list) or not all(isinstance(module, str) for module in modules):
        raise InputError(f"{path} is not a list of module names. Restore or remove it.")
    return modules


def read_json(path: Path, remedy: str = "Copy or record it again.") -> Any:
    return parse_json(read_text(path, MAX_FILE_BYTES), str(path), remedy)


def _read(folder: Path, name: FileName, mode: str, parse_node: Callable[[str, Any], AnyNode]) -> NodeFile[AnyNode]:
    path, npz_path = folder / name.json, folder / name.npz
    if not path.exists():
        path, document = npz_path, read_npz(npz_path, MAX_FILE_BYTES)
    elif npz_path.exists():
        document = read_json(path, "Copy it again, or remove it so that the .npz beside it is read.")
    else:
        document = read_json(path)
    if not isinstance(document, dict) or not isinstance(document.get("Nodes"), dict):
        raise InputError(f'{path} has no "Nodes" object, so INC did not write it. Copy or record it again.')
    stated = document.get("Mode")  # INC itself reads only the nodes
    if isinstance(stated, str) and stated.strip().lower() in {"dynamicrange", "scale"} - {mode.lower()}:
        raise InputError(f"{path} has Mode {stated.strip()}, but its name says {mode}. Rename it.")
    if not document["Nodes"]:
        raise InputError(f"{path} holds no nodes. Record it again, and let the server answer a request first.")
    nodes = {}
    for module, entry in document["Nodes"].items():
        try:
            if not isinstance(module, str):
                raise ValueError("has no name")
            nodes[module] = parse_node(module, entry)
        except ValueError as error:
            raise InputError(f"{path}: node {module} {error}. Correct it, or record the file again.") from None
    return NodeFile(nodes, _integer(document.get("LocalRank"), name.rank), _integer(document.get("NumSamples"), None))


def _integer(value: Any, default: int | None) -> int | None:
    return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else default


def _fields(module: str, entry: Any) -> tuple[list[Any], list[Any], Any]:
    if not isinstance(entry, dict):
        raise ValueError("is not an object")
    if unknown := [key for key in entry if key not in ("inputs", "outputs", "params")]:
        raise ValueError(f"has the key {reprlib.repr(unknown[0])}; INC accepts inputs, outputs and params")
    params = entry.get("params") or {}
    if not isinstance(params, dict) or any(key != "weight" for key in params):
        raise ValueError("has params other than a weight")
    inputs, outputs = _entries(entry.get("inputs"), "inputs"), _entries(entry.get("outputs"), "outputs")
    if not inputs and "softmax" not in leaf_name(module):  # only its result has a scale
        raise ValueError("has no inputs")
    if leaf_name(module) in (*MATMULS, *BLOCK_MATMULS) and len(inputs) != 2:
        raise ValueError(f"is a matrix product, which has 2 inputs, not {len(inputs)}")
    return inputs, outputs, params.get("weight")


def _entries(value: Any, key: str) -> list[Any]:
    value = [] if value is None else _plain(value)
    if not isinstance(value, list | tuple) or len(value) > MAX_NODE_ENTRIES:
        raise ValueError(f"must have a list of at most {MAX_NODE_ENTRIES} entries as its {key}")
    return list(value)


def _measured_node(module: str, entry: Any) -> Node:
    inputs, outputs, weight = _fields(module, entry)
    if is_moe_op(module) and len(outputs) < 2:
        raise ValueError("lacks the outputs of its experts")
    if weight is not None and len(outputs) == 2:
        # A row-parallel linear that reduces nothing leaves uninitialised memory in its second output.
        try:
            _magnitude(outputs[1])
        except ValueError:
            outputs[1] = outputs[0]
    return Node(
        tuple(map(_magnitude, inputs)), tuple(map(_magnitude, outputs)), None if weight is None else _magnitude(weight)
    )


def _scale_node(module: str, entry: Any) -> ScaleNode:
    inputs, outputs, weight = _fields(module, entry)
    if isinstance(weight, dict):
        if any(axis not in (0, 1, "0", "1") for axis in weight):
            raise ValueError("has per-channel weight scales for axes other than 0 and 1")
        weight = {int(axis): _scale(scales) for axis, scales in weight.items()}
    elif weight is not None:
        weight = _scale(weight)
    return ScaleNode(tuple(map(_magnitude, inputs)), tuple(map(_scale, outputs)), weight)


def _scale(value: Any) -> Scale:
    value = _plain(value)
    return tuple(map(_magnitude, value)) if isinstance(value, list) and value else _magnitude(value)


def _magnitude(value: Any) -> float:
    """One number, bare or as the 1x1 matrix that measurements use."""
    value = _plain(value)
    for _ in range(2):
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
    if type(value) not in (int, float):
        raise ValueError(f"has {reprlib.repr(value)} where the observer maxabs writes one number")
    if not 0 <= value <= BF16_MAX:
        overflow = isinstance(value, float) and not math.isfinite(value)
        raise ValueError(
            f"holds {reprlib.repr(value)}" + (", so the model overflowed" if overflow else ", out of range")
        )
    return float(value)


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, PickledArray) else value
