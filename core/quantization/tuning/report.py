"""What tuning gained on held-out text, and where it fell back to rounding to nearest."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

FORMAT_VERSION = 1


@dataclass(frozen=True)
class MatrixReport:
    name: str
    tuned: bool  # False: rounded to nearest
    # By held-out text: the tuned matrix's squared output error over that of nearest. Empty if no token reached it.
    error_ratios: dict[str, float]
    smoothed_channels: int = 0
    norm: str | None = None  # the tensor that its smoothing is folded into, unless that is the matrix before

    @property
    def error_ratio(self) -> float:
        """The mean ratio of the weights that are stored, so 1 after a fallback."""
        return fmean(self.error_ratios.values()) if self.tuned else 1.0


@dataclass(frozen=True)
class LayerReport:
    layer: str
    matrices: list[MatrixReport]

    @property
    def error_ratio(self) -> float:
        return _mean_ratio(self.matrices)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["layer"], [MatrixReport(**matrix) for matrix in stored["matrices"]])


@dataclass(frozen=True)
class TuneReport:
    tokens: dict[str, int]  # "fit", and each held-out text
    layers: list[LayerReport]

    @property
    def error_ratio(self) -> float:
        """The mean ratio over matrices. It is not one of KL divergences, in which some matrices count far more."""
        return _mean_ratio([matrix for layer in self.layers for matrix in layer.matrices])

    @property
    def fallbacks(self) -> list[str]:
        return [matrix.name for layer in self.layers for matrix in layer.matrices if not matrix.tuned]

    def as_json(self, labels: Mapping[str, str] = {}) -> dict[str, Any]:
        """The report as people read it, with each matrix under its label."""

        def described(matrix: MatrixReport) -> dict[str, Any]:
            outcome = {"node": labels.get(matrix.name, matrix.name), "tuned": matrix.tuned}
            outcome |= {"norm": matrix.norm} if matrix.norm else {}
            return outcome | {"error_ratios": matrix.error_ratios, "factored_channels": matrix.smoothed_channels}

        return {
            "format_version": FORMAT_VERSION,
            "error_ratio": self.error_ratio,
            "fallbacks": [labels.get(name, name) for name in self.fallbacks],
            "tokens": self.tokens,
            "layers": [
                {"layer": one.layer, "matrices": [*map(described, one.matrices)], "error_ratio": one.error_ratio}
                for one in self.layers
            ],
        }


def _mean_ratio(matrices: list[MatrixReport]) -> float:
    return fmean(matrix.error_ratio for matrix in matrices) if matrices else 1.0
