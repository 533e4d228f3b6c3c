"""Refuse groups of weights that a rank would cut through."""

import math
from collections.abc import Iterator
from pathlib import Path

from kiln.core.checkpoint.files import read_json_object
from kiln.core.checkpoint.fp8_source import weight_schemes
from kiln.core.checkpoint.tensors import TensorFiles
from kiln.core.errors import InputError
from kiln.core.models.architecture import Architecture
from kiln.core.quantization.scheme import Scheme
from kiln.kernels.int4 import PER_WORD

LARGEST_SUGGESTED = 256


def check_group_sizes(
    scheme: Scheme, architecture: Architecture, tp: int, expert_parallel: bool, cure: str = ""
) -> None:
    widths = [*_input_widths(scheme, architecture, tp, expert_parallel)]
    grouped = [(name, width, step) for name, width in widths if (step := scheme.format_of(name).column_multiple) > 1]
    if not (uneven := [one for one in grouped if one[1] % one[2]]):
        return
    (name, width, step), common = uneven[0], math.gcd(*(width for _, width, _ in grouped))
    sizes = [str(size) for size in range(LARGEST_SUGGESTED, 0, -PER_WORD) if common % size == 0]
    cure += f"These values of --group-size do: {', '.join(sizes)}." if sizes else "No size does; use an FP8 preset."
    where = f" on each of {tp} ranks" if tp > 1 else ""
    raise InputError(f"Groups of {step} do not divide the {width} inputs of {name}{where}. {cure}")


def check_packed_splits(bundle: Path, architecture: Architecture, tp: int, expert_parallel: bool) -> None:
    """The same, for a bundle that is served at another size than it was made for."""
    schemes = weight_schemes(read_json_object(bundle / "config.json").get("quantization_config") or {})
    if not (sizes := [one["group_size"] for one in schemes if one.get("type") == "int" and one.get("group_size")]):
        return
    firsts = {linear.name: linear.members[0] for layer in architecture.layers for linear in layer.linears}
    firsts |= {experts.name: experts.members(0)[0] for experts in architecture.experts}
    stored = TensorFiles(bundle).info
    packed = frozenset(name for name, member in firsts.items() if f"{member}.weight_packed" in stored)
    scheme = Scheme("gaudi3", "maxabs_hw", "bf16", packed, weight_format="int4", group_size=max(sizes))
    check_group_sizes(scheme, architecture, tp, expert_parallel, "Use fewer ranks, or prepare it again. ")


def _input_widths(
    scheme: Scheme, architecture: Architecture, tp: int, expert_parallel: bool
) -> Iterator[tuple[str, int]]:
    for linear in scheme.linears(architecture):
        yield linear.name, linear.shape[1] // (tp if linear.kind == "row" else 1)
    for experts in scheme.experts(architecture):
        yield experts.name, experts.hidden
        yield experts.name, experts.width // (1 if expert_parallel else tp)
