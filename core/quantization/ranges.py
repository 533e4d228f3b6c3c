"""The ranges of a model's activations, which its static scales follow from."""

from dataclasses import dataclass, field

from torch import Tensor

from kiln.core.calibration.statistics import Statistics
from kiln.core.models.architecture import Architecture

Peaks = dict[tuple[str, str], float]  # by module and quantity: a matrix's input, or attention's q, k or v


@dataclass(frozen=True)
class ActivationRanges:
    peaks: Peaks = field(default_factory=dict)
    channels: dict[str, Tensor] = field(default_factory=dict)  # by matrix, of its input; cards do not record these


def measured_ranges(architecture: Architecture, statistics: Statistics) -> ActivationRanges:
    """The ranges in Kiln's own statistics. An expert that saw no token takes the widest in its layer."""
    maxima = statistics.maxima
    peaks: Peaks = {}
    channels: dict[str, Tensor] = {}

    def peak(module: str, quantity: str) -> float:
        return float(maxima[f"{module}/{quantity}"].max())

    for layer in architecture.layers:
        for name in (linear.name for linear in layer.linears):
            channels[name], peaks[name, "input"] = maxima[f"{name}/input"], peak(name, "input")
        if experts := layer.experts:
            outer, widest = peak(experts.name, "input"), peak(experts.name, "inner")
            for expert, inner in enumerate(maxima[f"{experts.name}/inner"]):
                gate_up, down = experts.matrices(expert)
                channels[down] = inner.clone()  # a view would be pickled with every other expert's
                peaks |= {(gate_up, "input"): outer, (down, "input"): float(inner.max()) or widest}
    for layer in architecture.attention_layers:
        q, k, v = (peak(layer.attention, quantity) for quantity in "qkv")
        if layer.latent:
            q = layer.latent.query_range(q, peak(layer.attention, "scaled_q"))
            k = v = peak(layer.attention, "latent")
        peaks |= {(layer.attention, "q"): q, (layer.attention, "k"): k, (layer.attention, "v"): v}
    return ActivationRanges(peaks, channels)
