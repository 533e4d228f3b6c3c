"""What tuning gained on held-out text, and where it fell back to rounding to nearest."""

from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Self

FORMAT_VERSION = 1


@dataclass(frozen=True)
class MatrixReport:
    node: str
    tuned: bool  # False: rounded to nearest
    # By held-out text: the tuned matrix's squared output error over that of nearest. Empty if no token reached it.
    error_ratios: dict[str, float]
    factored_channels: int = 0

    @property
    def error_ratio(self) -> float:
        """Of what is stored."""
        return fmean(self.error_ratios.values()) if self.tuned else 1.0


@dataclass(frozen=True)
class LayerReport:
    layer: str
    matrices: list[MatrixReport]

    @property
    def error_ratio(self) -> float:
        return _mean_ratio(self.matrices)

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"error_ratio": self.error_ratio}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return cls(stored["layer"], [MatrixReport(**matrix) for matrix in stored["matrices"]])


@dataclass(frozen=True)
class TuneReport:
    tokens: dict[str, int]  # "fit", and each held-out text
    layers: list[LayerReport]

    @property
    def error_ratio(self) -> float:
        """The mean over matrices. It is not a ratio of KL divergences, in which some matrices count far more."""
        return _mean_ratio([matrix for layer in self.layers for matrix in layer.matrices])

    @property
    def fallbacks(self) -> list[str]:
        return [matrix.node for layer in self.layers for matrix in layer.matrices if not matrix.tuned]

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "error_ratio": self.error_ratio,
            "fallbacks": self.fallbacks,
            "tokens": self.tokens,
            "layers": [layer.as_json() for layer in self.layers],
        }


def _mean_ratio(matrices: list[MatrixReport]) -> float:
    return fmean(matrix.error_ratio for matrix in matrices) if matrices else 1.0
