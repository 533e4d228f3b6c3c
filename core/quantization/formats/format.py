"""The contract of a weight format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from kiln.core.checkpoint.tensors import TensorFiles
from kiln.kernels.int4 import scaled


class WeightFormat(ABC):
    """A matrix [N, K] is `values` on the format's grid, times a scale of [1], [N, 1] or [N, groups]."""

    label: ClassVar[str]  # for people
    packing: ClassVar[str]  # compressed-tensors' name for how it is stored
    leaf: ClassVar[str]  # the tensor that holds the values
    rounds_inputs: ClassVar[bool]  # to FP8. If not, the product is in BF16
    has_scale_table: ClassVar[bool]  # its scales are few, so the stage `scales` chooses and lists them

    @property
    @abstractmethod
    def bytes_per_weight(self) -> float: ...

    @property
    def column_multiple(self) -> int:
        """What must divide the input width that each rank holds."""
        return 1

    @abstractmethod
    def config(self) -> dict[str, Any]:
        """Its entry in `config_groups`, without the targets."""

    @abstractmethod
    def sizes(self, rows: int, columns: int) -> dict[str, int]:
        """The bytes of each tensor that stands for one matrix, by its last name."""

    @abstractmethod
    def scales(
        self, members: Sequence[str], weight: Tensor, chosen: Mapping[str, Tensor]
    ) -> tuple[Tensor, float | None]:
        """A fused weight's scale and input scale, for rounding to nearest. `chosen` are the stage `scales`'."""

    @abstractmethod
    def rescaled(self, weight: Tensor, scale: Tensor, importance: Tensor | None = None) -> Tensor:
        """The scale of a weight that smoothing may have changed. `importance` weighs the error in each column."""

    @abstractmethod
    def smallest(self, scale: Tensor) -> float:
        """The size below which a row's weights lose precision."""

    @abstractmethod
    def snap(self, values: Tensor) -> Tensor:
        """float32 -> the nearest values on the grid."""

    @abstractmethod
    def turns(self, wanted: Tensor, rounded: Tensor, step: Tensor | None, cost: Tensor) -> Tensor:
        """When each weight of a block [batch, columns, rows] is rounded, from 0 for the first to 1 for the last.

        `step` is each one's scale, or None if that is divided out. `cost` is that of a unit of error in its column.
        """

    @abstractmethod
    def encode(self, values: Tensor) -> Tensor:
        """Values on the grid -> the tensor `leaf`."""

    @abstractmethod
    def beside(self, scale: Tensor, input_scale: float | None, shape: tuple[int, int]) -> dict[str, Tensor]:
        """The other tensors of one matrix, by their last names."""

    @abstractmethod
    def problems(self, stored: TensorFiles, members: Sequence[str]) -> Iterator[str]:
        """What is wrong with a fused group in a bundle, which has each member's `leaf`."""

    def on_grid(self, weight: Tensor, scale: Tensor) -> Tensor:
        return self.snap(scaled(weight.float(), 1 / scale.view(len(scale), -1)))

    def nearest(self, weight: Tensor, scale: Tensor) -> Tensor:
        """What is left of a weight that is rounded to nearest, in float32."""
        return scaled(self.on_grid(weight, scale), scale.view(len(scale), -1))

    def encode_nearest(self, weight: Tensor, scale: Tensor) -> Tensor:
        return self.encode(self.on_grid(weight, scale))
