"""The ranges that a bundle is made from, whether Kiln measured them or cards did."""

from collections.abc import Callable
from dataclasses import dataclass

from kiln.core.bundle.manifest import DataRecord
from kiln.core.inc.nodes import Nodes
from kiln.core.quantization.ranges import ActivationRanges


@dataclass(frozen=True)
class Ranges:
    key: str  # the hash of all that decides them
    data: DataRecord
    activations: ActivationRanges
    ranks: Callable[[int], list[Nodes]]  # for INC's files: each rank's nodes, for a card count
    measured: frozenset[int] = frozenset()  # the samples that they come from
