"""Report on a model's nodes: which of them would clip, and a plot of their ranges."""

import re
from collections import defaultdict
from pathlib import Path

from kiln.core.inc.nodes import Nodes, expert_matrix, is_moe_op, leaf_name
from kiln.core.numerics.devices import DeviceProfile
from kiln.core.numerics.scale_methods import ScaleMethod

NAMED_AT_MOST = 3
_LAYER = re.compile(r"\D+\.(\d+)\.(.+)")


def clipped_modules(nodes: Nodes, method: ScaleMethod, device: DeviceProfile) -> dict[str, tuple[float, float]]:
    """Module -> the largest value seen, and the largest that its scale can hold."""
    clipped = {}
    for name, node in nodes.items():
        seen = () if method.dynamic else node.inputs + (node.outputs[1:] if is_moe_op(name) else ())
        limits = [(value, method.activation_scale(value, device) * device.fp8_max) for value in seen]
        if node.weight:
            limits.append((node.weight, method.weight_scale_from_maxabs(node.weight, device) * device.fp8_max))
        if over := [(value, limit) for value, limit in limits if value > limit]:
            clipped[name] = max(over)
    return clipped


def describe_clipping(clipped: dict[str, tuple[float, float]], device: DeviceProfile) -> str:
    worst = sorted(clipped, key=lambda name: clipped[name][1] / clipped[name][0])[:NAMED_AT_MOST]
    examples = "; ".join(f"{name} reaches {clipped[name][0]:.0f}, limit {clipped[name][1]:.0f}" for name in worst)
    return f"Values are beyond {device.label}'s scales in {len(clipped)} module(s): {examples}."


def plot_ranges(nodes: Nodes, device: DeviceProfile, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    inputs: dict[str, dict[int, float]] = defaultdict(dict)
    weights: dict[str, dict[int, float]] = defaultdict(dict)
    for name, node in nodes.items():
        if not (match := _LAYER.fullmatch(name)):
            continue
        layer, matrix = int(match[1]), expert_matrix(name)
        label = f"experts' {matrix.group.removesuffix('_list')}" if matrix else leaf_name(name)
        if node.weight is not None:
            weights[label][layer] = max(node.weight, weights[label].get(layer, 0))
        if is_moe_op(name):
            inputs["experts' w13"][layer], inputs["experts' w2"][layer] = node.inputs[0], max(node.outputs[1:])
        elif not matrix and (node.weight is not None or label.endswith("_cache")):
            inputs[label][layer] = node.inputs[0]

    figure = Figure(figsize=(11, 7.5), layout="constrained")
    upper, lower = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    colours = {label: f"C{index}" for index, label in enumerate(inputs | weights)}
    upper.axhline(device.aligned_limit, color="black", linestyle=":", label=f"{device.label} clips above")
    for axes, series, title in ((upper, inputs, "Activations"), (lower, weights, "Weights")):
        for label, by_layer in series.items():
            axes.plot(list(by_layer), list(by_layer.values()), marker=".", color=colours[label], label=label)
        axes.set(yscale="log", title=title, ylabel="largest magnitude")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    lower.set(xlabel="layer")
    lower.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=100)
